package anchor

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"syscall"
)

// This is the part of a connection whose peer detaches.

// ErrDoubt ends a connection whose next byte the peer might take for a header.
var ErrDoubt = fmt.Errorf("%w: the path failed while the peer took the descriptor", syscall.ECONNRESET)

// hold takes the sender off the path, and tells the peer how the anchor goes on.
func (c *Conn) hold(asked note) {
	o := &c.out
	if c.handover.detached { // noteGone answers it
		return
	} else if c.exposure.writing {
		c.notes.putOff = asked
		return
	}
	c.handover.barred = true
	o.Release()
	if o.VoidPath(); o.OnPath() {
		c.recall()
	}
	if c.exposure.known {
		c.countForeignWrites()
	}
	answer := note{kind: noteEnded, serial: asked.serial}
	switch {
	case o.CanHold() && !c.handover.exiting && (asked.offset != 0 || !o.Uncut()):
		cut := o.Hold(o.log.Bytes()[o.Logged()-o.Unsent():])
		answer = note{noteHeld, cut.Marker, asked.serial, o.First(), cut.Position}
	case o.Uncut() && !c.anchor.failed:
		answer.kind = noteUncut
	}
	c.sendNote(answer, nil)
}

// resume ignores a note that comes after the hold has lapsed. The peer finds that out on the anchor.
func (c *Conn) resume(n note, returned []byte) error {
	o := &c.out
	if !o.Held() {
		return nil
	}
	if o.Logged()+len(returned) > 2*maxReturned || !o.Resume(n.offset, len(returned)) {
		return errors.New("the bytes given back do not fit the stream")
	}
	o.log = *bytes.NewBuffer(slices.Concat(returned, o.log.Bytes()))
	o.dropDelivered()
	return nil
}

// watchHold follows each tick.
func (c *Conn) watchHold() {
	if h := &c.handover; c.out.Held() {
		if h.holdLeft -= c.tickLength; h.holdLeft < 0 {
			c.out.Lapse()
		}
	}
}

func (c *Conn) peerDetached() {
	c.handover.peerDetached = true
	c.out.Release()
	c.losePath(noCause, ErrDetached)
	c.dismissKeeper()
	c.expectHeader()
}

func (c *Conn) dismissKeeper() {
	if c.keeper != nil && !c.closing.closed {
		c.keeper.Closed()
	}
	c.keeper = nil
}
