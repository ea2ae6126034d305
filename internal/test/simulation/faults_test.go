package simulation

import (
	"net"
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

type faultKind string

const (
	// pause and flap must cost no connection a byte.
	pause faultKind = "pause"
	flap  faultKind = "brief port down"
	// oneQP harms one connection, and the rest all those of a host.
	oneQP      faultKind = "one QP error"
	vanish     faultKind = "vanish"
	portDown   faultKind = "port down"
	removal    faultKind = "device removal"
	fatal      faultKind = "device fatal"
	addrChange faultKind = "address change"
	allQPs     faultKind = "every QP error"
	cqError    faultKind = "CQ error"
	srqError   faultKind = "SRQ error"
	failedCall faultKind = "failed verbs call"
)

var faultEvents = map[faultKind]ibv.EventType{
	flap: ibv.EventPortDown, portDown: ibv.EventPortDown, removal: ibv.EventDeviceRemoved, fatal: ibv.EventDeviceFatal,
	addrChange: ibv.EventAddrChange, allQPs: ibv.EventQPError, cqError: ibv.EventCQError, srqError: ibv.EventSRQError,
}

type fault struct {
	kind      faultKind
	host      int
	at, lasts time.Duration
	// talk is the victim of oneQP, and call the number of the failedCall.
	talk, call int
}

func (s *scenario) newFault(d dice, first bool) fault {
	kinds := []faultKind{pause, pause, oneQP, oneQP, vanish, portDown, removal, fatal, addrChange, allQPs, cqError, srqError, failedCall}
	if first {
		// Two flaps could add up to an outage.
		kinds = append(kinds, flap)
	}
	f := fault{kind: pick(d, kinds...), host: d.IntN(hostCount), at: d.wait(40 * s.tick())}
	switch f.kind {
	case pause:
		// Two of these stay under the handshake's timeout.
		f.lasts = d.wait(4 * time.Second)
	case flap:
		f.lasts = d.wait(10 * time.Millisecond)
	case portDown, removal, fatal:
		f.lasts = pick(d, d.wait(100*s.tick()), d.wait(5*time.Second), 0)
	case oneQP:
		f.talk = d.IntN(len(s.talks))
		f.host = s.talks[f.talk].ends[d.IntN(2)].host
	case failedCall:
		f.at, f.call = 0, d.upTo(600)
	default:
	}
	return f
}

// needsKeepAlive reports whether a fault can leave a peer untold.
func (s *scenario) needsKeepAlive() bool {
	return slices.ContainsFunc(s.faults, func(f fault) bool {
		return slices.Contains([]faultKind{pause, vanish, portDown, removal, fatal}, f.kind)
	})
}

// touches reports whether the fault may slow a connection, and harms whether it
// may end it.
func (f fault) touches(t *talk) bool {
	if f.kind == oneQP {
		return f.talk == t.number
	}
	return f.host == t.plan.ends[0].host || f.host == t.plan.ends[1].host
}

func (f fault) harms(t *talk) bool { return f.kind != pause && f.kind != flap && f.touches(t) }

func (w *world) inject(f fault) {
	time.Sleep(f.at)
	h := w.hosts[f.host]
	switch f.kind {
	case pause:
		h.Pause()
	case vanish:
		h.vanished.Store(true)
		h.Vanish()
	case oneQP:
		for _, e := range w.talks[f.talk].ends {
			if c := e.conn.Load(); c != nil && e.plan.host == f.host {
				h.FailQP(c.LocalAddr().(*net.TCPAddr).AddrPort(), c.RemoteAddr().(*net.TCPAddr).AddrPort())
			}
		}
	case failedCall: // armed before the host's first call
	default:
		h.Inject(h.addr.Addr(), faultEvents[f.kind])
	}
	if f.lasts > 0 {
		time.Sleep(f.lasts)
		w.repair(f)
	}
}

func (w *world) repair(f fault) {
	switch h := w.hosts[f.host]; f.kind {
	case pause:
		h.Resume()
	case flap, portDown:
		h.Inject(h.addr.Addr(), ibv.EventPortUp)
	case removal, fatal:
		h.RestoreDevice(h.addr.Addr())
	case failedCall:
		h.FailCall(0)
	default:
	}
}
