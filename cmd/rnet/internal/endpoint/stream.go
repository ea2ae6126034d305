package endpoint

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/rsock-go/rnet"
)

const bufferSize = 64 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// A Stream is a connection on which neither end can take a part for the whole:
// it is reset unless Finish closes it, and Read gives EOF only if the peer did.
type Stream struct {
	conn rnet.Conn
	// kernelOnly says that conn is plain TCP for good. TransportOf cannot: it also
	// gives TCP for a connection that is between two paths.
	kernelOnly bool

	// writing is held during a write or a copy, and guards broken.
	writing sync.Mutex
	broken  error
	// source is nil until Join.
	source *Stream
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
	s.noteWriteError(err)
	return n, err
}

func (s *Stream) noteWriteError(err error) {
	// EPIPE says that the peer's EOF came before its reset.
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != syscall.EPIPE {
		s.broken = err
	}
}

func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	if errors.Is(err, io.EOF) {
		err = cmp.Or(s.hiddenFailure(), err)
	}
	return n, err
}

// hiddenFailure follows an EOF, and corrects Linux, which reports a socket's
// failure to one call only: if a write got it, the read gets EOF.
func (s *Stream) hiddenFailure() error {
	if runtime.GOOS != "linux" || !s.kernelOnly || s.conn.CloseRead() == nil {
		return nil
	}
	// Shutdown fails on a socket that is finished, where no write blocks. A copy may
	// be waiting for its source, and goes on afterwards.
	if source := s.source; source != nil {
		_ = source.conn.SetReadDeadline(time.Unix(1, 0))
		defer func() { _ = source.conn.SetReadDeadline(time.Time{}) }()
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.broken
}

// Join makes each of two streams the source of the other's Copy. Neither may
// have a read deadline.
func Join(a, b *Stream) { a.source, b.source = b, a }

// Copy writes what the joined stream gives until its EOF, and says which of the two failed.
func (s *Stream) Copy() (copied int64, readErr, writeErr error) {
	for {
		n, readErr, writeErr := s.copyUntilDeadline()
		if copied += n; readErr == nil && writeErr == nil {
			return copied, s.source.hiddenFailure(), nil
		} else if !errors.Is(readErr, os.ErrDeadlineExceeded) {
			return copied, readErr, writeErr
		}
	}
}

func (s *Stream) copyUntilDeadline() (n int64, readErr, writeErr error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	var err error
	switch from := s.source; {
	case !from.kernelOnly:
		n, err = from.conn.WriteTo(s.conn)
	case !s.kernelOnly:
		n, err = s.conn.ReadFrom(from.conn)
	default: // splice would not say which socket failed
		buf := buffers.Get().(*[bufferSize]byte)
		defer buffers.Put(buf)
		n, err = io.CopyBuffer(struct{ io.Writer }{s.conn}, struct{ io.Reader }{from.conn}, buf[:])
	}
	for inner := err; inner != nil; inner = errors.Unwrap(inner) {
		if op, ok := inner.(*net.OpError); ok && op.Op == "write" { //nolint:errorlint // each layer in turn
			s.noteWriteError(op)
			return n, nil, op
		} else if ok && op.Op == "read" {
			return n, op, nil
		}
	}
	return n, err, nil
}

// CloseWrite ends the outgoing stream.
func (s *Stream) CloseWrite() error { return s.conn.CloseWrite() }

// LimitWrites fails the writes that have not ended within d.
func (s *Stream) LimitWrites(d time.Duration) { _ = s.conn.SetWriteDeadline(time.Now().Add(d)) }

// Finish closes the connection, and delivers what was written.
func (s *Stream) Finish() error {
	rnet.CountBytes(s.conn)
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
