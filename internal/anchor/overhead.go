package anchor

import "math"

// Bytes of ours that lie unread in the socket would make the process's exit a reset.

// dropDuplicates takes them out, unless a Read will.
func (c *Conn) dropDuplicates() {
	if !c.readers.TryLock() {
		return
	}
	defer c.readers.Unlock()
	if c.in.engaged && !c.closing.closed && c.in.lent.Standing() == 0 {
		c.in.direct = nil
		_, _ = c.lookAhead(math.MaxUint64)
	}
}

// expectHeader follows the peer's word that it has begun a run with no data.
func (c *Conn) expectHeader() {
	c.handover.headerDue = true
	c.dropHeaderSoon()
}

func (c *Conn) dropHeaderSoon() {
	h := &c.handover
	if !h.headerDue || h.dropping {
		return
	}
	h.dropping = true
	go func() {
		if c.inReadersPlace(true, c.dropHeader) != nil { // a function that reads has seen to it
			c.mu.Lock()
			defer c.mu.Unlock()
			h.headerDue, h.dropping = false, false
		}
	}()
}

// dropHeader may go ahead of the path's bytes, since a header alone is no gap.
func (c *Conn) dropHeader(*request) error {
	in := &c.in
	c.handover.headerDue, c.handover.dropping = false, false
	if !in.engaged || c.closing.closed || len(in.stash) > 0 {
		return nil
	}
	c.look()
	if end, ok := in.HeaderEnd(); ok {
		c.skipInSocket(end, func() bool { return true })
		c.handover.headerDue = in.Position() < end && !c.anchor.hungUp
	}
	return nil
}
