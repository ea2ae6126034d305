package anchortest

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
)

// A Socket is one end of a [Link], and an [anchor.Socket]. It panics if it is used after Close.
type Socket struct {
	// Copied is what IsCopied says.
	Copied bool

	link *Link
	peer *Socket
	port int

	// inFlight are on their way to this end.
	inFlight   []segment
	delivering bool

	// unacknowledged starts at sequence number acknowledged. The peer has room up to limit.
	unacknowledged            []byte
	acknowledged, sent, limit int
	finQueued, finSent        bool
	sendBuffer                int
	// full says that a Write has found too little room. Only then does room bring an event.
	full bool

	unread        []byte
	received      int
	finReceived   bool
	receiveBuffer int

	// aborted says that the connection has failed, and err is what no call has reported yet.
	aborted bool
	err     error
	// orphaned says that the kernel has no descriptor for it, by Close or by Exit.
	closed, orphaned bool
	guarded          bool
	linger           int

	report    func(anchor.Events)
	reporting bool
}

func (s *Socket) lock() (unlock func()) {
	if s.link.mu.Lock(); s.closed {
		panic("a socket was used after Close")
	}
	return s.link.mu.Unlock
}

func (s *Socket) Watch(report func(anchor.Events)) error {
	defer s.lock()()
	s.report = report
	s.signal()
	return nil
}

// signal is an edge. As with epoll, the event gives the state at the time that it is fetched.
func (s *Socket) signal() {
	if s.reporting || s.report == nil || s.closed {
		return
	}
	s.reporting = true
	after(s.link.delay(), func() {
		s.link.mu.Lock()
		s.reporting = false
		hungUp, closed := s.finReceived || s.aborted || s.orphaned, s.closed
		events := anchor.Events{Readable: hungUp || len(s.unread) > 0, HungUp: hungUp, Failed: s.err != nil || s.orphaned}
		s.link.mu.Unlock()
		if !closed {
			s.report(events)
		}
	})
}

func (s *Socket) Read(p []byte) (int, error) { return s.receiveInto(p, true) }
func (s *Socket) Peek(p []byte) (int, error) { return s.receiveInto(p, false) }

func (s *Socket) receiveInto(p []byte, consume bool) (int, error) {
	defer s.lock()()
	switch {
	case s.orphaned:
		return 0, syscall.ECONNABORTED
	case len(s.unread) > 0 && !consume:
		return copy(p, s.unread), nil
	case len(s.unread) > 0:
		n := copy(p, s.unread)
		if s.unread = s.unread[n:]; !s.aborted && !s.finReceived {
			s.send(segment{})
		}
		return n, nil
	case s.err != nil && !s.finReceived:
		return 0, s.takeError()
	case s.finReceived || s.aborted:
		return 0, io.EOF
	}
	return 0, anchor.ErrWouldBlock
}

func (s *Socket) Write(p []byte) (int, error) {
	defer s.lock()()
	switch {
	case s.orphaned:
		return 0, syscall.ECONNABORTED
	case s.err != nil:
		return 0, s.takeError()
	case s.aborted || s.finQueued:
		return 0, syscall.EPIPE
	}
	n := min(len(p), s.sendBuffer-len(s.unacknowledged))
	if s.full = s.full || n < len(p); n == 0 {
		return 0, anchor.ErrWouldBlock
	}
	s.unacknowledged = append(s.unacknowledged, p[:n]...)
	s.transmit()
	return n, nil
}

func (s *Socket) CloseWrite() error {
	defer s.lock()()
	if s.aborted || s.orphaned {
		return syscall.ENOTCONN
	}
	s.finQueued = true
	s.transmit()
	s.signal()
	return nil
}

func (s *Socket) TakeError() error {
	defer s.lock()()
	return s.takeError()
}

func (s *Socket) takeError() (err error) {
	err, s.err = s.err, nil
	return err
}

func (s *Socket) Unacknowledged() int {
	defer s.lock()()
	if s.finQueued && !s.finAcknowledged() {
		return len(s.unacknowledged) + 1
	}
	return len(s.unacknowledged)
}

func (s *Socket) finAcknowledged() bool { return s.finSent && s.acknowledged == s.sent }

func (s *Socket) Guard(on bool) {
	defer s.lock()()
	s.guarded = on
}

func (s *Socket) Linger() int {
	defer s.lock()()
	return s.linger
}

func (s *Socket) SetLinger(sec int) error {
	defer s.lock()()
	s.linger = sec
	return nil
}

func (s *Socket) Close() error {
	defer s.lock()()
	s.closed = true
	s.orphan()
	for end := time.Now().Add(time.Duration(s.linger) * time.Second); !s.aborted && !s.finAcknowledged() && time.Now().Before(end); {
		s.link.mu.Unlock()
		time.Sleep(time.Millisecond)
		s.link.mu.Lock()
	}
	return nil
}

// Closed reports whether Close has been called.
func (s *Socket) Closed() bool {
	s.link.mu.Lock()
	defer s.link.mu.Unlock()
	return s.closed
}

// Exit does what the kernel does for a process that ends. To what is left of the
// process, the socket has failed.
func (s *Socket) Exit() {
	s.link.mu.Lock()
	defer s.link.mu.Unlock()
	s.orphan()
	s.signal()
}

func (s *Socket) orphan() {
	if s.orphaned {
		return
	}
	switch s.orphaned = true; {
	case s.aborted || s.finReceived && s.finAcknowledged():
	case s.guarded || s.linger == 0 || len(s.unread) > 0:
		s.reset()
	default:
		s.finQueued = true
		s.transmit()
	}
}

func (s *Socket) reset() {
	s.aborted = true
	s.send(segment{reset: true})
}

func (s *Socket) abort(errno syscall.Errno) {
	if !s.aborted && (!s.finReceived || !s.finAcknowledged()) {
		s.aborted, s.err = true, errno
		s.signal()
	}
}

func (s *Socket) send(seg segment) {
	seg.acknowledged, seg.limit = s.received, s.received-len(s.unread)+s.receiveBuffer
	s.link.send(s.peer, seg)
}

// transmit sends what the peer has room for, in segments of random length.
func (s *Socket) transmit() {
	for !s.finSent {
		rest := s.unacknowledged[s.sent-s.acknowledged:]
		n := min(len(rest), s.limit-s.sent)
		if n > 1 && s.link.random.IntN(4) == 0 {
			n = 1 + s.link.random.IntN(min(n, 12))
		}
		if s.finSent = s.finQueued && len(rest) == 0; s.finSent {
			s.sent++
		} else if n <= 0 {
			return
		}
		s.sent += max(n, 0)
		s.send(segment{data: slices.Clone(rest[:max(n, 0)]), fin: s.finSent})
	}
}

func (s *Socket) receive(seg segment) {
	switch {
	case seg.reset && s.finReceived && !s.finQueued:
		s.abort(syscall.EPIPE)
		return
	case seg.reset:
		s.abort(syscall.ECONNRESET)
		return
	case s.aborted || s.orphaned && len(seg.data) > 0:
		s.reset()
		return
	}
	s.unacknowledged = s.unacknowledged[min(seg.acknowledged-s.acknowledged, len(s.unacknowledged)):]
	s.acknowledged, s.limit = seg.acknowledged, seg.limit
	if s.full && 3*len(s.unacknowledged) <= 2*s.sendBuffer {
		s.full = false
		s.signal()
	}
	if s.unread, s.received = append(s.unread, seg.data...), s.received+len(seg.data); seg.fin {
		s.finReceived = true
		s.received++
	}
	if seg.fin || len(seg.data) > 0 {
		s.send(segment{})
		s.signal()
	}
	s.transmit()
}

func (s *Socket) LocalAddr() net.Addr  { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: s.port} }
func (s *Socket) RemoteAddr() net.Addr { return s.peer.LocalAddr() }

// A simulated socket has no descriptor, so nobody else reads or writes it.
func (*Socket) Control(func(uintptr)) error { return errors.ErrUnsupported }
func (*Socket) File() (*os.File, error)     { return nil, errors.ErrUnsupported }
func (*Socket) Traffic() anchor.Traffic     { return anchor.Traffic{} }
func (s *Socket) IsCopied() bool            { return s.Copied }
func (*Socket) Abort()                      {}
func (*Socket) MakeRoom(int)                {}
func (*Socket) RecheckLinger()              {}

func (*Socket) SetNoDelay(bool) error                        { return nil }
func (*Socket) SetKeepAlivePeriod(time.Duration) error       { return nil }
func (*Socket) SetKeepAliveConfig(net.KeepAliveConfig) error { return nil }
func (*Socket) SetReadBuffer(int) error                      { return nil }
func (*Socket) SetWriteBuffer(int) error                     { return nil }
