package anchor

// Use is how a group's connections divide between their carriers.
type Use struct {
	// OnPath, by transport, and WithoutPath count those that the program has not closed.
	OnPath      map[string]int
	WithoutPath int
	// TCPSent and TCPReceived are the bytes of all anchors, past and present. They never fall.
	TCPSent, TCPReceived uint64
}

// ReadUse briefly locks each connection.
func (g *Group) ReadUse() Use {
	use := Use{OnPath: map[string]int{}}
	for _, c := range g.Conns() {
		c.mu.Lock()
		c.addToSums()
		switch {
		case c.closing.closed:
		case c.OnPath():
			use.OnPath[c.transport]++
		default:
			use.WithoutPath++
		}
		c.mu.Unlock()
	}
	use.TCPSent, use.TCPReceived = g.tcpSent.Load(), g.tcpReceived.Load()
	return use
}

// addToSums gives the group the anchor's bytes that it lacks. It runs at a reading and at
// the end, so that calls on different connections write to no common counter.
func (c *Conn) addToSums() {
	n := &c.counts
	c.group.tcpSent.Add(n.anchorSent - n.summedSent)
	c.group.tcpReceived.Add(n.anchorReceived - n.summedReceived)
	n.summedSent, n.summedReceived = n.anchorSent, n.anchorReceived
}
