package anchor

import (
	"errors"
	"io"
	"reflect"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// maxShown bounds the bytes that one call of a RawConn's function sees on a stand-in.
const maxShown = 64 << 10

// A rawReader is what the last call of RawConn.Read has shown of its function. c.readers guards it.
type rawReader struct {
	code uintptr
	// waits says that it has asked to wait, and callsRead that it reads by syscall.Read.
	waits, callsRead bool
}

// rawRead is RawConn.Read. f gets the anchor while that has the whole stream, and else a stand-in.
func (c *Conn) rawRead(f func(fd uintptr) bool, diverted bool) error {
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if code := reflect.ValueOf(f).Pointer(); code != c.in.raw.code {
		c.in.raw = rawReader{code: code}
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
	return !in.engaged && len(in.again)+len(in.stash) == 0 && !c.closing.readClosed && !c.anchor.failed && !c.prefaceDue()
}

func (c *Conn) readOnAnchor(f func(fd uintptr) bool) (done bool, err error) {
	c.expose()
	c.exposure.rawRead, c.anchor.readable = true, true
	c.mu.Unlock()
	defer c.mu.Lock()
	err = c.socket.Control(func(fd uintptr) { done = f(fd) })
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

// A showing is one call of a RawConn's function with a stand-in.
type showing struct {
	conn    *Conn
	standIn *standIn
	// shown counts the bytes of in.again that the stand-in was given, and end is what followed them.
	shown int
	end   error
	// direct says that the stand-in stays empty, and that syscall.Read takes from the carriers.
	direct, calledRead bool

	done bool
	// more says that there is something that the function has not seen, and ignored
	// that it has taken nothing of what it saw.
	more, ignored bool
}

// show releases c.mu while f runs.
func (c *Conn) show(f func(fd uintptr) bool, diverted bool) (s *showing, err error) {
	raw := &c.in.raw
	s = &showing{conn: c, direct: diverted && raw.callsRead}
	if s.standIn, err = takeStandIn(); err != nil {
		return s, err
	}
	if !raw.waits { // a look must not depend on events that are on their way
		c.catchUp()
	}
	if !s.direct {
		s.feed()
	}
	s.run(f)
	raw.callsRead = s.calledRead
	if s.more = s.direct && !s.calledRead; s.shown > 0 {
		taken := s.shown - s.standIn.unread()
		if taken > 0 {
			c.took(taken)
		}
		s.more, s.ignored = taken > 0 && len(c.in.again) > s.shown-taken, taken == 0
	}
	s.ignored = s.ignored || s.end != nil
	if written := s.standIn.release(); len(written) > 0 {
		c.mu.Unlock()
		defer c.mu.Lock()
		c.writers.Lock()
		defer c.writers.Unlock()
		_, err = c.write(written)
	}
	return s, err
}

func (c *Conn) catchUp() {
	if c.anchor.readable = true; len(c.paths) > 0 {
		c.paths[0].CatchUp()
	}
}

func (s *showing) run(f func(fd uintptr) bool) {
	c := s.conn
	c.mu.Unlock()
	defer c.mu.Lock()
	s.standIn.showing.Store(s)
	defer s.standIn.showing.Store(nil)
	if !s.direct {
		defer pump(func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			s.feed()
		})()
	}
	s.done = f(uintptr(s.standIn.outer))
}

// feed gives the stand-in what has arrived, and then the end of the stream.
func (s *showing) feed() {
	c := s.conn
	if s.end != nil {
		return
	}
	if s.shown >= maxShown { // for a function that goes on reading
		taken := s.shown - s.standIn.unread()
		c.took(taken)
		s.shown -= taken
	}
	end := c.gather(maxShown)
	rest := c.in.again[s.shown:min(len(c.in.again), maxShown)]
	s.shown += s.standIn.give(rest)
	if end == nil && (c.closing.readClosed || c.closing.closed) {
		end = io.EOF
	}
	if end != nil && s.shown == len(c.in.again) {
		s.end = end
		s.standIn.finish(!errors.Is(end, io.EOF))
	}
}

// ReadDiverted is what syscall.Read asks first, in a program that uses
// [Handle.DivertedSyscallConn]. It keeps no reference to p.
func ReadDiverted(fd int, p []byte) (n int, err error, handled bool) { //nolint:staticcheck // the order of net's splice
	s := showingOf(fd)
	if s == nil {
		return 0, nil, false
	}
	if s.calledRead = true; !s.direct || len(p) == 0 {
		return 0, nil, false
	}
	if n, err = s.readNow(p); err != nil {
		n = -1
	}
	return n, err, true
}

// readNow is read(2) on a socket that does not block.
func (s *showing) readNow(p []byte) (n int, err error) {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.want = len(p)
	from, err := c.findSource()
	switch c.in.want = 0; {
	case errors.Is(err, io.EOF) || err == nil && !from.ready && c.closing.readClosed:
		s.end = io.EOF
		return 0, nil
	case err != nil:
		errno := syscall.ECONNRESET
		errors.As(err, &errno)
		s.end = err
		return 0, errno
	case !from.ready:
		return 0, syscall.EAGAIN
	case from.path != nil:
		n = from.path.Take(p)
		c.in.TookPath(n)
	default:
		n, _ = guarded.Copy(p, from.data)
		c.took(n)
	}
	if n == 0 {
		return 0, errFault
	}
	return n, nil
}
