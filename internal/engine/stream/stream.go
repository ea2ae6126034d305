// Package stream is the byte stream of one path: the protocol of
// docs/protocol.md over a queue pair, with TCP's blocking, deadlines and closing.
//
// A [Stream] has two halves that never block: a sender, which turns bytes into
// messages, and a receiver, which turns messages into bytes. The Stream itself
// holds the lock, makes calls wait, and runs the timers. Its errors are bare, for
// the caller to put in a *net.OpError.
package stream

import (
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

// A Stream is one end of a path. Its methods may be called concurrently.
type Stream struct {
	// Fixed by New.
	transport string
	started   time.Time
	spin      progress.SpinPolicy

	names atomic.Pointer[Names]

	// readers and writers make concurrent calls take turns. They come before
	// every lock of package queuepair.
	readers, writers sync.Mutex

	// mu guards the rest, and the queue pair.
	mu  progress.Mutex
	qp  queuepair.QueuePair
	out sender
	in  receiver

	// tie is nil unless the stream has a tag.
	tie *tie
	// backlog is set until the dialer's first message, on the accepting end.
	backlog Backlog
	// cleanup closes the stream if the program drops its Handle.
	cleanup runtime.Cleanup
	closing closing
	// peerTimeout bounds the handshake, then a wait for a share, and then Close.
	peerTimeout peerTimeout
	keepAlive   keepAlive

	reader, writer, closer      progress.Waiter
	readDeadline, writeDeadline deadline
}

// Names are what a stream goes by in errors, statistics and the log.
type Names struct {
	Network       string
	Local, Remote *net.TCPAddr
}

// Names returns the stream's names, which callers must not change.
func (s *Stream) Names() *Names { return s.names.Load() }

// Rename is for a stream that takes the place of another connection.
func (s *Stream) Rename(names Names) { s.names.Store(&names) }

// Transport is that of the stream's [Setup].
func (s *Stream) Transport() string { return s.transport }

// Started is when the stream was made.
func (s *Stream) Started() time.Time { return s.started }

// Peer is the process at the other end. It works after Close too.
func (s *Stream) Peer() ibv.Process { return s.qp.Peer() }

// briefRead is the unread bytes below which a reader passes calls that move bulk.
const briefRead = 8 << 10

// wait releases s.mu until wake is called on w.
func (s *Stream) wait(w *progress.Waiter) { s.qp.Poller().Wait(w, &s.mu, &s.spin) }

func (s *Stream) wake(w *progress.Waiter) {
	if w.Waiting() && s.qp.Poller().Wake(w, w == &s.reader && s.in.unread() < briefRead) {
		s.qp.Counts.Wakeups++
	}
}

func (s *Stream) wakeAll() {
	s.wake(&s.reader)
	s.wake(&s.writer)
	s.wake(&s.closer)
}

// set applies a setting unless the stream has been closed.
func (s *Stream) set(apply func()) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.closed {
		return net.ErrClosed
	}
	apply()
	return nil
}

// Stats is what rsock.ConnStats says beyond the stream's names.
type Stats struct {
	stats.Counters
	ibv.QPAttr
	Device                                      string
	Port                                        int
	QP                                          uint32
	Started                                     time.Time
	SendCredits, SendWindow, RecvWindow, Unread int
	Undelivered                                 int
}

// Stats works after Close too.
func (s *Stream) Stats() Stats {
	s.mu.Lock()
	now := Stats{
		Counters: s.qp.Counts, Device: s.qp.Attr().Name, Port: s.qp.Port(), Started: s.started,
		SendWindow: s.out.window.Room(), RecvWindow: s.in.window.offer(), Unread: s.in.unread(), Undelivered: s.out.held(),
	}
	now.SendCredits, _ = s.out.credits.Load()
	s.mu.Unlock()
	now.QP, now.QPAttr = s.qp.Query()
	return now
}
