package anchor

// Ticking reports whether the connection's timer is pending.
func (c *Conn) Ticking() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tickLength != 0
}
