package anchor

import "runtime"

// Ticking reports whether the connection's timer is pending.
func (c *Conn) Ticking() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tickLength != 0
}

// StopSending leaves the connection as others find it while Close waits for its carriers.
func (c *Conn) StopSending() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closing.closed = true
	c.stopSending()
}

// CloseCarriers does the rest.
func (c *Conn) CloseCarriers() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeCarriers()
}

// Flush is Group.Flush for one connection, since a rig has both ends in one group.
func (c *Conn) Flush() { c.flush() }

// Writing reports whether a call has its turn at the writers' lock.
func (c *Conn) Writing() bool {
	free := c.writers.Mutex.TryLock()
	if free {
		c.writers.Unlock()
	}
	return !free
}

// EndPathUnderLock is for a socket that the connection calls with its lock held.
func (c *Conn) EndPathUnderLock() {
	for c.path.Drop(); !c.path.Ended(); {
		runtime.Gosched()
	}
}
