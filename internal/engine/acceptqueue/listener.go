package acceptqueue

import (
	"io"
	"net"
	"runtime"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// A Listener is a program's hold on a queue. Whatever fills the queue does not
// refer to it, so the collector can tell when the program has dropped it.
type Listener[C any] struct {
	queue    *Queue[C]
	producer io.Closer
	cleanup  runtime.Cleanup
}

// HandOver returns the listener whose Close, or loss, closes producer. That
// closes the queue in turn, and may block.
func (q *Queue[C]) HandOver(producer io.Closer) *Listener[C] {
	l := &Listener[C]{queue: q, producer: producer}
	if !bubble.Inside() { // a cleanup would run outside
		l.cleanup = runtime.AddCleanup(l, func(c io.Closer) { go func() { _ = c.Close() }() }, producer)
	}
	return l
}

// Accept, and the methods after it, are those of a net.TCPListener.
func (l *Listener[C]) Accept() (C, error) {
	defer runtime.KeepAlive(l)
	return l.queue.Accept()
}

func (l *Listener[C]) Addr() net.Addr { return l.queue.addr }

func (l *Listener[C]) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(l)
	return l.queue.SetDeadline(t)
}

func (l *Listener[C]) Close() error {
	defer runtime.KeepAlive(l)
	l.cleanup.Stop()
	return l.producer.Close()
}
