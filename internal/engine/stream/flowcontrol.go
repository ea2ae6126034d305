package stream

import (
	"errors"

	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// An honest peer's updates answer what this end sent. It is allowed
// firstUpdates, then one for each message's credit, and for the window one for
// each segment and one for every bytesPerUpdate.
const firstUpdates, bytesPerUpdate = 256, 256

// flowControl is the sender's account of the headers that go each way: what the
// peer has granted, and what it is owed.
type flowControl struct {
	credits credits.Counter
	window  credits.SendWindow
	// share is the one that this end gives, and fullShare all that it offered.
	share     credits.Share
	fullShare uint16
	// incoming is the receiver's window, whose limit every header carries.
	incoming *window
	counter  dataCounter

	// flagsOwed go on the next message, and confirmationOwed says that the peer
	// waits for one to learn that its last has arrived.
	flagsOwed        wire.Flags
	confirmationOwed bool
	// grip is that of the share which this end gives, and gripOwed says that the peer has another.
	grip     wire.Grip
	gripOwed bool
	// peerGrip is that of the peer's. burst counts the bytes sent since credits last came, up to shortBurst.
	peerGrip wire.Grip
	burst    uint16
	// lastData is the place, among the messagesSent, of the last that had data.
	messagesSent, lastData uint64
	updatesAllowed         int64
}

// takeGrants applies the credits, the share and the limit in a peer's header.
func (f *flowControl) takeGrants(h *wire.Header) error {
	if err := f.credits.Received(int(h.Credits)); err != nil {
		return err
	}
	if f.peerGrip = h.Grip; h.Credits > 0 {
		f.burst = 0
	}
	// Any other question on a bare path goes unanswered, or a flood could pay for itself.
	if f.credits.KeepTo(int(h.Share)) && h.Flags&flagAsk != 0 {
		f.confirmationOwed = true
	}
	return f.window.Extend(h.Limit)
}

// takeUpdate counts an update against the peer's allowance. One that retracts
// needs room for that too.
func (f *flowControl) takeUpdate(flags wire.Flags) error {
	if f.updatesAllowed--; f.updatesAllowed < 0 || f.updatesAllowed == 0 && flags&flagRetract != 0 {
		return errors.New("flood of control messages")
	}
	return nil
}

// takeRetraction gives up the room past limit, and has the peer told so.
func (f *flowControl) takeRetraction(limit uint64) {
	f.window.Retract(limit)
	f.flagsOwed |= flagRetracted
	f.updatesAllowed-- // the answer earns the peer none
}

// updateDue reports whether the peer waits for anything but credits.
func (f *flowControl) updateDue() bool {
	return f.confirmationOwed || f.flagsOwed&^flagsOfLeaving != 0 || f.share.CutDue() || f.gripOwed || f.incoming.updateDue()
}

// answered is how many of the messages sent have had their credit back.
func (f *flowControl) answered() uint64 { return f.messagesSent - uint64(f.credits.Unanswered()) }

// statedShare is the share as a header has it.
func (f *flowControl) statedShare() uint8 {
	if f.share.Next() == int(f.fullShare) {
		return 0
	}
	return uint8(f.share.Next())
}

// draftHeader writes the header of the next message, which piggybacks all that
// the peer is owed, and returns the window size in it. The window for its data
// is already spent. Nothing else has changed until commitHeader.
func (f *flowControl) draftHeader(into []byte, kind wire.Type, length int) (window int) {
	_, owed := f.credits.Load()
	window = f.incoming.offer()
	flags := f.flagsOwed
	if kind == msgData && f.window.Room() == 0 {
		flags |= flagBlocked
	}
	if kind == msgData && f.credits.LastOfShare() {
		flags |= flagMore
	}
	if f.share.Lowers() {
		flags |= flagAsk
	}
	wire.PutHeader(into, kind, flags, uint16(owed), uint32(length), f.statedShare(), f.grip, f.incoming.Limit(window))
	return window
}

// commitHeader spends a credit, which the caller knows to be there.
func (f *flowControl) commitHeader(kind wire.Type, purpose credits.Purpose, length, window int) {
	returned, _ := f.credits.Spend(purpose)
	f.share.Sent(&f.credits)
	before := f.incoming.Promised()
	f.incoming.Advertise(window)
	f.updatesAllowed++
	f.messagesSent++
	f.confirmationOwed, f.gripOwed, f.flagsOwed = false, false, 0
	counts := f.counter.counts
	switch kind {
	case msgData:
		f.lastData, f.burst = f.messagesSent, uint16(min(int(f.burst)+length, shortBurst))
		f.updatesAllowed += 1 + int64(length/bytesPerUpdate)
		f.counter.count(length, &counts.BytesSent, &counts.SegmentsSent)
		if returned > 0 || f.incoming.Promised() != before {
			counts.UpdatesPiggybacked++
		}
	case msgUpdate:
		counts.UpdatesAlone++
	}
}

// putHeader starts a message that is sure to be posted.
func (f *flowControl) putHeader(into []byte, kind wire.Type, purpose credits.Purpose, length int) {
	f.commitHeader(kind, purpose, length, f.draftHeader(into, kind, length))
}

// A dataCounter counts one direction's data, less what is left of its preamble.
type dataCounter struct {
	counts   *stats.Counters
	preamble int
}

func (c *dataCounter) count(n int, bytes, segments *uint64) {
	hidden := min(n, c.preamble)
	if c.preamble -= hidden; n > hidden {
		*bytes += uint64(n - hidden)
		*segments++
	}
}
