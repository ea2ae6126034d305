package anchor

// leaving is a call's move of the sender to the anchor. It first lets the path be
// acknowledged, since what it has to send again may not fit in the socket.
type leaving struct{ left bool }

func (c *Conn) beginLeaving() leaving {
	if c.path != nil && !c.local && !c.closing.done {
		c.path.Ask()
	}
	return leaving{}
}

// goOnLeaving reports whether the sender keeps off the path.
func (c *Conn) goOnLeaving(l *leaving) bool {
	if c.settle(); !l.left && (!c.out.Unsettled() || !c.health.asking) {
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
