package negotiate

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

// A puller takes one connection at a time from the kernel's queue. On a shared port each pull is
// reserved for a call of Accept, which then returns that connection whatever happens.
type puller struct {
	// pulling is held for the length of a pull.
	pulling sync.Mutex
	// hurry is set during a pull, and ends its waits. The listener's lock guards it and reserved.
	hurry    func()
	reserved bool
	// setAside counts the bare connections that are still joining after their pull.
	setAside int
}

// acceptTCP leaves connections in the kernel's queue, where they cost no
// descriptor, until Accept or an offer waits for one.
func (l *listener) acceptTCP() {
	for l.queue.AwaitDemand(l.expectsTCP) {
		l.pull()
	}
}

func (l *listener) expectsTCP() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	waiting := l.queue.Len() + l.lines.held + len(l.parked)
	needed := len(l.lines.of) > 0 || l.post.ExpectsBare()
	return !l.shared.Load() && waiting < l.backlog && (needed || (l.awaitsUnlinked() || l.post.Expects()) && l.affords(l.queue.Len()))
}

func (l *listener) pull() {
	l.pulling.Lock()
	defer l.pulling.Unlock()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	l.beginPull(cancel)
	var m *member
	if tcp, err := withDescriptor(ctx, l.host, l.tcp.AcceptTCP); err == nil {
		l.host.noteSocket(tcp)
		m = l.take(ctx, tcp)
	} else if !errors.Is(err, os.ErrDeadlineExceeded) {
		if lacksDescriptor(err) {
			l.releaseHeld()
		}
		l.queue.Fail(err)
	}
	l.endPull(ctx, m)
}

func (l *listener) beginPull(cancel context.CancelFunc) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.tcp.SetDeadline(time.Time{})
	l.hurry = func() {
		cancel()
		_ = l.tcp.SetDeadline(time.Unix(1, 0))
	}
	if l.queue.Closed() {
		l.hurry()
	} else if l.shared.Load() {
		l.reservePull()
	}
}

// reservePull ends the pull under way, unless a call of Accept waits for it. That one
// is not begun again, since whoever gets the socket may make it block.
func (l *listener) reservePull() {
	if l.hurry == nil {
		return
	}
	if l.reserved = l.queue.Reserve(l.hurry); !l.reserved {
		l.hurry()
	}
}

// endPull lasts, for a reservation, until m has gone to the queue. m may be nil.
// One that is bare cannot go there yet, and may be set aside to join for a later Accept.
func (l *listener) endPull(ctx context.Context, m *member) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reserved && m != nil {
		if l.awaitTaken(ctx, m); m.tcp != nil && m.bare && !l.queue.Closed() && l.setAside < l.backlog {
			m.setAside = true
			l.setAside++
		} else {
			m.release(errJoinsLate)
		}
	}
	if l.reserved {
		l.queue.Release()
	}
	l.hurry, l.reserved = nil, false
}

// awaitTaken releases the lock until m is taken, or has kept other connections waiting too long.
func (l *listener) awaitTaken(ctx context.Context, m *member) {
	taken, limit := make(chan struct{}), l.host.crowdedAge
	if m.taken = taken; m.bare {
		limit *= 2
	}
	for m.tcp != nil && ctx.Err() == nil && (time.Since(m.established) < limit || isIdle(l.tcp)) {
		l.mu.Unlock()
		select {
		case <-taken:
		case <-ctx.Done():
		case <-time.After(crowdPoll):
		}
		l.mu.Lock() // whoever has taken the connection queues it under the lock
	}
}

// endPulling follows the queue's Close.
func (l *listener) endPulling() {
	l.mu.Lock()
	if l.hurry != nil {
		l.hurry()
	}
	l.mu.Unlock()
	l.pulling.Lock()
	l.pulling.Unlock() //nolint:staticcheck // the last pull has ended
}

// take returns the member that an accepted connection has become, if any.
func (l *listener) take(ctx context.Context, tcp *net.TCPConn) *member {
	source := addrPortOf(tcp.RemoteAddr())
	if !l.cfg.admits(source) {
		reset(tcp)
		return nil
	}
	l.cfg.tune(tcp)
	ttl := l.host.arrivalTTL(tcp, source.Addr().Is4())
	if m := markOf(ttl); m.invites() {
		return l.takeInvited(ctx, tcp, m)
	} else if m.kind == knocked {
		return l.takeKnocked(ctx, tcp, source)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.takeTCP(tcp, source, ttl)
}
