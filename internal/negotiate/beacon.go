package negotiate

import (
	"hash/maphash"
	"net"
	"runtime"
	"slices"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/beacon"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/rsock"
)

// This is what rnet conns sees of a process.

// withBeacon makes a new host answer while it has an anchor or an open device. Both end
// by themselves, and a device lingers, so a run of short connections lights it only once.
func (h *Host) withBeacon() *Host {
	use := beacon.New(h.describe).Use
	h.anchored.OnUse, h.anchored.OnPlain = use, markDetached
	for _, transport := range fastTransports {
		h.stacks[transport].onUse = use
	}
	return h
}

// describe iterates over the connections that have a path, or may get one.
func (h *Host) describe(yield func(beacon.Conn) bool) {
	for _, anchored := range h.anchored.Conns() {
		conn := beacon.Conn{ConnStats: anchored.Stats()}
		if conn.Network == TCP.String() {
			if why := fallbackOfAnchored(anchored); why != nil {
				conn.Reason, conn.Why = why.Reason().String(), beacon.Shorten(why.Error())
			}
		}
		if !yield(conn) {
			return
		}
	}
	for _, stack := range h.OpenStacks {
		for _, stream := range stack.Streams() {
			if stream.IsBare() && !yield(beacon.Conn{ConnStats: (*rsock.Conn)(stream.View()).Stats()}) {
				return
			}
		}
	}
}

// markDescribed marks the socket of a connection that describe has.
func markDescribed(socket uintptr) { beacon.Mark{}.Put(int(socket)) }

// markDetached marks a socket that describe has no longer, and that may be open elsewhere.
func markDetached(socket uintptr, transport string) {
	explained(&Fallback{[]cause{causeOf(transportNamed(transport), anchor.ErrDetached)}}).Put(int(socket))
}

var noteSeed = maphash.MakeSeed()

// markFallback marks a connection that stays on kernel TCP, unless rnet is switched off.
func markFallback(conn *net.TCPConn, why *Fallback) {
	if runtime.GOOS == "linux" && (why.Reason() != ReasonRestricted || !SwitchedOff()) {
		control(conn, explained(why).Put)
	}
}

// explained returns a fallback's mark, whose words it has put in a note.
func explained(why *Fallback) beacon.Mark {
	var words uint64 // a hash of why.Error(), which takes longer to make
	for _, c := range why.causes {
		part := struct {
			before     uint64
			transport  Transport
			reason     Reason
			remembered bool
			text       string
		}{words, c.transport, c.reason, c.remembered, ""}
		if c.err != nil {
			part.text = c.err.Error()
		}
		words = maphash.Comparable(noteSeed, part)
	}
	mark := beacon.Mark{Reason: why.Reason().String(), Note: beacon.NoteOf(words)}
	mark.Explain(why)
	return mark
}

// SwitchedOff reports whether RNET_TRANSPORTS allows nothing but TCP.
func SwitchedOff() bool {
	allowed, _ := settings.Transports.Read()
	return len(allowed) > 0 && !slices.ContainsFunc(allowed, func(name string) bool { return name != TCP.String() })
}
