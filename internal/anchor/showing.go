package anchor

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// maxShown bounds the bytes that one call of a RawConn's function sees on a stand-in.
const maxShown = 64 << 10

// manners are what a function has done when it was shown nothing. Each has its
// first calls with a stand-in of the connection's own, which serves any function.
type manners struct {
	// quiet says that it has returned at once and left no trace, so a blank will do.
	quiet atomic.Bool
	// callsRead says that it has tried syscall.Read, and otherwise that it has since done without.
	callsRead, otherwise atomic.Bool
}

// mannersByCode has an entry for each function of the program that RawConn.Read has had.
var mannersByCode sync.Map

func mannersOf(code uintptr) *manners {
	found, ok := mannersByCode.Load(code)
	if !ok {
		found, _ = mannersByCode.LoadOrStore(code, new(manners))
	}
	return found.(*manners)
}

// A showing is one call of a RawConn's function with a stand-in or a blank.
type showing struct {
	conn    *Conn
	standIn *standIn
	// shown counts the bytes of in.again that the stand-in was given, and end is what followed them.
	shown int
	end   error
	// direct says that the function has a blank, and that syscall.Read takes from the carriers.
	direct, calledRead bool

	done bool
	// more says that there is something that the function has not seen, and ignored
	// that it has taken nothing of what it saw.
	more, ignored bool
}

// show releases c.mu while f runs.
func (c *Conn) show(f func(fd uintptr) bool, diverted bool) (s *showing, err error) {
	m := c.in.raw.manners
	quiet := m.quiet.Load()
	s = &showing{conn: c, direct: diverted && quiet && m.callsRead.Load() && !m.otherwise.Load()}
	if !c.in.raw.waits { // a look must not depend on events that are on their way
		c.catchUp()
	}
	if s.direct || quiet && c.gather(maxShown) == nil && len(c.in.again) == 0 && !c.closing.readClosed {
		err = s.onBlank(f)
	} else {
		err = s.onStandIn(f, diverted)
	}
	if s.direct && !s.calledRead && err == nil {
		m.otherwise.Store(true)
		s.more = true
	}
	s.ignored = s.ignored || s.end != nil
	return s, err
}

func (c *Conn) catchUp() {
	if c.anchor.readable = true; len(c.paths) > 0 {
		c.paths[0].CatchUp()
	}
}

func (s *showing) onBlank(f func(fd uintptr) bool) error {
	b, err := takeBlank()
	if err != nil {
		return err
	}
	defer b.release()
	b.showing.Store(s)
	defer b.showing.Store(nil)
	s.conn.call(onStandIn, func() { s.done = f(uintptr(b.fd)) })
	return nil
}

func (s *showing) onStandIn(f func(fd uintptr) bool, diverted bool) (err error) {
	c := s.conn
	if s.standIn, err = takeStandIn(&c.readStandIn); err != nil {
		return err
	}
	var blocked bool
	defer func() { err = s.settle(blocked) }() // after a panic too
	if s.feed(); diverted {
		defer watchStandIn(s.standIn.outer, s)()
	}
	c.call(onStandIn, func() {
		defer pump(func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			blocked = true
			s.feed()
		})()
		s.done = f(uintptr(s.standIn.outer))
	})
	return nil
}

// settle consumes what the function has read from the stand-in, and sends what it has written.
func (s *showing) settle(blocked bool) (err error) {
	c, m := s.conn, s.conn.in.raw.manners
	if s.shown == 0 && s.end == nil && !blocked && s.standIn.isAsNew() {
		m.callsRead.Store(s.calledRead)
		m.quiet.Store(true)
		s.standIn.close()
		return nil
	}
	if s.shown > 0 {
		taken := s.shown - s.standIn.unread()
		c.took(taken)
		s.more, s.ignored = taken > 0 && len(c.in.again) > s.shown-taken, taken == 0
		s.standIn.discardUnread()
	}
	written := s.standIn.written()
	if c.keepStandIn(&c.readStandIn, s.standIn); len(written) > 0 {
		m.quiet.Store(false)
		c.mu.Unlock()
		defer c.mu.Lock()
		c.writers.Lock()
		defer c.writers.Unlock()
		_, err = c.write(written)
	}
	return err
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
	if end == nil && c.closing.readClosed {
		end = io.EOF
	} else if end == nil && c.closing.closed { // Close waits for the function, and the stream is not whole
		end = net.ErrClosed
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
