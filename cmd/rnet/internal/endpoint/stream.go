package endpoint

import (
	"errors"
	"io"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/rsock-go/rnet"
)

// A Stream is a connection on which neither end can take a part for the whole:
// it is reset unless Finish closes it, and Read gives EOF only if the peer did.
type Stream struct {
	conn rnet.Conn
	// kernelOnly says that conn is plain TCP for good. TransportOf cannot: it also
	// gives TCP for a connection that is between two paths.
	kernelOnly bool

	// writing is held during a write, and guards broken.
	writing sync.Mutex
	broken  error
}

// NewStream takes conn over. The kernel resets it too, if the process dies.
func NewStream(conn rnet.Conn) *Stream {
	_ = conn.SetLinger(0) // if conn is gone, its next call says so
	_, mayHavePath := rnet.StatsOf(conn)
	return &Stream{conn: conn, kernelOnly: !mayHavePath}
}

func (s *Stream) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	n, err := s.conn.Write(p)
	// EPIPE says that the peer's EOF came before its reset.
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != syscall.EPIPE {
		s.broken = err
	}
	return n, err
}

// Read corrects Linux, which reports a socket's failure to one call only: if a
// write got it, the read gets EOF.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	if !errors.Is(err, io.EOF) || runtime.GOOS != "linux" || !s.kernelOnly || s.conn.CloseRead() == nil {
		return n, err
	}
	// Shutdown fails on a socket that is finished, where no write blocks.
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.broken != nil {
		return n, s.broken
	}
	return n, err
}

// CloseWrite ends the outgoing stream.
func (s *Stream) CloseWrite() error { return s.conn.CloseWrite() }

// LimitWrites fails the writes that have not ended within d.
func (s *Stream) LimitWrites(d time.Duration) { _ = s.conn.SetWriteDeadline(time.Now().Add(d)) }

// Finish closes the connection, and delivers what was written.
func (s *Stream) Finish() error {
	_ = s.conn.SetLinger(-1)
	return s.conn.Close()
}

// FinishBeforeExit is Finish for a process that ends next. Only the kernel goes
// on delivering after that, and it may have yet to be given what a path has lost.
// So any connection but a plain one lingers for a minute.
func (s *Stream) FinishBeforeExit() error {
	if s.kernelOnly {
		return s.Finish()
	}
	_ = s.conn.SetLinger(60)
	return s.conn.Close()
}

// Reset closes the connection as [Reset] does.
func (s *Stream) Reset() { Reset(s.conn) }
