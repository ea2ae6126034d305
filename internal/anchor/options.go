package anchor

import (
	"net"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

// options are what the program has set, for paths to come.
type options struct {
	readDeadline, writeDeadline time.Time
	// Each of these is nil until it is set.
	readBuffer, writeBuffer *int
	noDelay                 *bool
	keepAlive               *net.KeepAliveConfig
	keepAliveIdle           *time.Duration
}

// applyTo drops errors, which only a stream that is closed gives.
func (o *options) applyTo(s *stream.Stream) {
	_, _ = s.SetReadDeadline(o.readDeadline), s.SetWriteDeadline(o.writeDeadline)
	if o.readBuffer != nil {
		_ = s.SetReadBuffer(*o.readBuffer)
	}
	if o.writeBuffer != nil {
		_ = s.SetWriteBuffer(*o.writeBuffer)
	}
	if o.noDelay != nil {
		_ = s.SetNoDelay(*o.noDelay)
	}
	if o.keepAlive != nil {
		_ = s.SetKeepAliveConfig(*o.keepAlive)
	}
	if o.keepAliveIdle != nil {
		_ = s.SetKeepAlivePeriod(*o.keepAliveIdle)
	}
}

func (c *Conn) setDeadline(t time.Time, read, write bool) error {
	if !t.IsZero() && t == t.Round(0) { //nolint:staticcheck // only == sees a monotonic reading
		t = time.Now().Add(time.Until(t)) // so that setting the clock does not move it
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return net.ErrClosed
	}
	for _, path := range c.paths {
		switch {
		case read && write:
			_ = path.SetDeadline(t)
		case read:
			_ = path.SetReadDeadline(t)
		default:
			_ = path.SetWriteDeadline(t)
		}
	}
	if read {
		c.options.readDeadline = t
		c.readable.send()
	}
	if write {
		c.options.writeDeadline = t
		c.writable.send()
	}
	return nil
}

// set gives an option to the anchor, and records it for the paths.
func (c *Conn) set(onSocket func(Socket) error, record func(*options)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return net.ErrClosed
	}
	if !c.anchor.closed {
		if err := onSocket(c.socket); err != nil {
			return bare(err)
		}
	}
	if record(&c.options); c.path != nil {
		c.options.applyTo(c.path)
	}
	return nil
}

func (c *Conn) setLinger(sec int) error {
	return c.set(func(s Socket) error { return s.SetLinger(sec) }, func(*options) {})
}

// mergeKeepAlive reads config as package net does: a negative value keeps what was there.
func (o *options) mergeKeepAlive(config net.KeepAliveConfig) {
	if config.Idle >= 0 {
		o.keepAliveIdle = &config.Idle
	}
	if config.Interval < 0 && o.keepAlive != nil {
		config.Interval = o.keepAlive.Interval
	}
	o.keepAlive = &config
}

// bare strips the *net.OpError from err, for a caller that adds its own.
func bare(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost layer is meant
		return op.Err
	}
	return err
}
