package anchor

// leaving is a call's move of the sender to the anchor. It first lets the path be
// acknowledged, since what it has to send again may not fit in the socket.
type leaving struct {
	left bool
	// asks counts its questions, and covered is the offset that the last one's answer acknowledges.
	asks    int
	covered uint64
}

// maxAsks ends the wait behind a writer that never pauses.
const maxAsks = 4

func (c *Conn) beginLeaving() leaving {
	var l leaving
	c.askBeforeLeaving(&l)
	return l
}

func (c *Conn) askBeforeLeaving(l *leaving) {
	if l.asks++; c.path != nil && !c.local && !c.closing.done {
		if status := c.checkPath(); !status.Asking { // an earlier question covers less
			l.covered = status.Offset
		}
		if c.path != nil {
			c.path.Ask()
			c.health.asking = true
		}
	}
}

// goOnLeaving reports whether the sender keeps off the path.
func (c *Conn) goOnLeaving(l *leaving) bool {
	switch c.settle(); {
	case l.left || c.out.Unsettled() && c.health.asking:
	case c.out.Unsettled() && !c.local && l.asks < maxAsks && l.covered != c.path.Offset():
		c.askBeforeLeaving(l)
	default:
		l.left = true
		c.handover.leaving++
	}
	c.steps(false)
	return l.left
}

func (c *Conn) endLeaving(l *leaving) {
	if l.left {
		c.handover.leaving--
	}
}
