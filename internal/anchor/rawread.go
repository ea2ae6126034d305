package anchor

import (
	"reflect"
)

// A rawReader is the function of the last RawConn.Read.
type rawReader struct {
	code    uintptr
	manners *manners
	// waits says that it has asked to wait.
	waits   bool
	calling place
}

// A place is what a function has been given, while it runs.
type place uint8

const (
	onAnchor place = iota + 1
	onStandIn
)

// call releases c.mu while f runs.
func (c *Conn) call(at place, f func()) {
	c.in.raw.calling = at
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		c.in.raw.calling = 0
		if c.handover.request != nil {
			c.settled.send()
		}
	}()
	f()
}

// rawRead is RawConn.Read. f gets the anchor while that has the whole stream, and else a stand-in.
func (c *Conn) rawRead(f func(fd uintptr) bool, diverted bool) error {
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if code := reflect.ValueOf(f).Pointer(); code != c.in.raw.code {
		c.in.raw = rawReader{code: code, manners: mannersOf(code)}
	}
	for repeated := false; ; {
		if err := c.readError(); err != nil {
			return err
		}
		if c.anchorIsStream() && (!diverted || !c.in.raw.waits || c.handover.detached) {
			if done, err := c.readOnAnchor(f); done || err != nil {
				return err
			}
			if c.in.raw.waits = true; !diverted || c.handover.detached {
				c.wait(c.readable, c.options.readDeadline)
			}
			continue
		}
		s, err := c.show(f, diverted)
		if s.done || err != nil {
			return err
		}
		// A function may ask to wait before it has tried, for bytes that are there already.
		if c.in.raw.waits, repeated = true, !repeated && s.ignored; !repeated && !s.more {
			c.awaitMore(s.end != nil)
		}
	}
}

func (c *Conn) anchorIsStream() bool {
	in := &c.in
	return !in.engaged && !in.hasInHand() && !c.closing.readClosed && !c.anchor.failed && !c.prefaceDue()
}

func (c *Conn) readOnAnchor(f func(fd uintptr) bool) (done bool, err error) {
	c.expose()
	c.exposure.rawRead, c.anchor.readable = true, true
	c.call(onAnchor, func() { err = c.socket.Control(func(fd uintptr) { done = f(fd) }) })
	return done, err
}

// awaitMore waits for what a stand-in has yet to show. Its caller finds any error again.
func (c *Conn) awaitMore(ended bool) {
	if ended || len(c.in.again) >= maxShown {
		c.wait(c.readable, c.options.readDeadline)
		return
	}
	inHand := len(c.in.again)
	_, _ = c.awaitSource(0, func() (source, error) {
		if len(c.in.again) != inHand { // after a Detach
			return source{ready: true}, nil
		}
		return c.nextSource()
	})
	c.in.direct = nil
}
