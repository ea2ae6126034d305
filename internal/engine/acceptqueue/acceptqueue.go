// Package acceptqueue holds a listener's connections until Accept takes them,
// with the blocking, the deadline and the errors of a net.TCPListener.
//
// A queue makes its channels once and shares no timer. So one that was made
// outside a testing/synctest bubble can be used inside one, where a sync.Cond
// or a new channel would be fatal to wake from outside.
package acceptqueue

import (
	"net"
	"os"
	"sync"
	"time"
)

// A Queue hands out connections of type C in the order of their arrival. It
// calls nothing under its lock, so its callers may hold locks of their own.
type Queue[C any] struct {
	network string
	addr    net.Addr
	// turn lets calls of Accept wait one at a time, as a socket does.
	turn                     chan struct{}
	wakeAccept, wakeProducer signal

	mu       sync.Mutex
	closed   bool
	deadline time.Time
	ready    []C
	failure  error // for the present Accept, if it finds no connection
	outdated bool  // whether an Accept has begun since AwaitDemand returned
	sleeping bool  // whether a call of Accept waits for a connection
	// hurry is set during a reservation, and due says that ready[0] has fulfilled one.
	hurry func()
	due   bool
}

// A signal wakes one goroutine, now or when it next waits.
type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New returns an empty queue, whose errors name network and addr.
func New[C any](network string, addr net.Addr) *Queue[C] {
	return &Queue[C]{
		network: network, addr: addr,
		turn: make(chan struct{}, 1), wakeAccept: make(signal, 1), wakeProducer: make(signal, 1),
	}
}

// Push adds conn. If the queue is closed, and has no reservation, it reports false,
// and the caller keeps conn.
func (q *Queue[C]) Push(conn C) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.hurry != nil {
		q.hurry, q.due = nil, true
	} else if q.closed {
		return false
	}
	q.ready = append(q.ready, conn)
	q.wakeAccept.send()
	return true
}

// Reserve binds a waiting Accept to return the next connection that is pushed, or
// reports false. Once Close or its deadline would end that call, it calls hurry,
// perhaps often, and waits for Push or Release. There is one reservation at a time.
func (q *Queue[C]) Reserve(hurry func()) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.lacking() || q.closed {
		return false
	}
	q.hurry = hurry
	return true
}

// Release ends a reservation, unless Push has.
func (q *Queue[C]) Release() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.hurry = nil
	q.wakeAccept.send()
}

// Fail makes the present Accept return err, if no connection is queued. A later one, and
// one that began after the fetch did, have the producer try again: the cause may have passed.
func (q *Queue[C]) Fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.outdated {
		q.failure = err
	}
	q.wakeAccept.send()
}

// Len returns the number of connections that wait for Accept.
func (q *Queue[C]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.ready)
}

// Closed reports whether Close has been called.
func (q *Queue[C]) Closed() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.closed
}

// Accept waits for the next connection. Close and the deadline come first,
// unless it is reserved.
func (q *Queue[C]) Accept() (conn C, err error) {
	q.turn <- struct{}{}
	defer func() { <-q.turn }()

	q.mu.Lock()
	defer q.mu.Unlock()
	for q.failure, q.outdated = nil, true; ; {
		q.wakeProducer.send()
		switch ended := q.ended(); {
		case q.due, ended == nil && len(q.ready) > 0:
			conn, q.ready[0] = q.ready[0], conn
			q.ready, q.due = q.ready[1:], false
		case ended != nil && q.hurry != nil:
			q.hurryUnlocked()
			continue
		case ended != nil:
			err = q.opError("accept", ended)
		case q.failure != nil && q.hurry == nil:
			err, q.failure = q.failure, nil
		default:
			q.sleeping = true
			q.sleepUnlocked()
			q.sleeping = false
			continue
		}
		return conn, err
	}
}

func (q *Queue[C]) lacking() bool { return q.sleeping && len(q.ready) == 0 }

// ended returns what keeps Accept from waiting, or nil. Only Accept asks, since a bubble has its own clock.
func (q *Queue[C]) ended() error {
	switch {
	case q.closed:
		return net.ErrClosed
	case !q.deadline.IsZero() && !time.Now().Before(q.deadline):
		return os.ErrDeadlineExceeded
	}
	return nil
}

// hurryUnlocked releases the lock until something changes.
func (q *Queue[C]) hurryUnlocked() {
	hurry := q.hurry
	q.mu.Unlock()
	defer q.mu.Lock()
	hurry()
	<-q.wakeAccept
}

// sleepUnlocked releases the lock until something changes or the deadline passes.
func (q *Queue[C]) sleepUnlocked() {
	var timeout <-chan time.Time
	if !q.deadline.IsZero() {
		timeout = time.After(time.Until(q.deadline))
	}
	q.mu.Unlock()
	defer q.mu.Lock()
	select {
	case <-q.wakeAccept:
	case <-timeout:
	}
}

// AwaitDemand is for one goroutine that fetches connections only when they are
// wanted. It waits until a call of Accept lacks one, or until wanted reports
// true, but in either case until Accept has come after [Queue.Fail].
// It reports false once the queue is closed.
func (q *Queue[C]) AwaitDemand(wanted func() bool) bool {
	for {
		q.mu.Lock()
		closed, failed, lacking := q.closed, q.failure != nil, q.lacking()
		q.outdated = false
		q.mu.Unlock()
		if closed || !failed && (lacking || wanted()) {
			return !closed
		}
		<-q.wakeProducer
	}
}

// RecheckDemand has [Queue.AwaitDemand] call wanted again, as every Accept does.
func (q *Queue[C]) RecheckDemand() { q.wakeProducer.send() }

// SetDeadline reaches calls of Accept that already wait. The zero time means none.
func (q *Queue[C]) SetDeadline(deadline time.Time) error {
	if !deadline.IsZero() {
		// With a monotonic reading, setting the clock does not move it.
		deadline = time.Now().Add(time.Until(deadline))
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return q.opError("set", net.ErrClosed)
	}
	q.deadline = deadline
	q.wakeAccept.send()
	return nil
}

// Close ends every wait, and returns the connections that Accept has not taken.
// A second call fails.
func (q *Queue[C]) Close() (unaccepted []C, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, q.opError("close", net.ErrClosed)
	}
	kept := 0
	if q.due {
		kept = 1
	}
	q.closed, q.ready, unaccepted = true, q.ready[:kept:kept], q.ready[kept:]
	q.wakeAccept.send()
	q.wakeProducer.send()
	return unaccepted, nil
}

func (q *Queue[C]) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: q.network, Addr: q.addr, Err: err}
}
