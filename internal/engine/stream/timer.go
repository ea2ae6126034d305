package stream

import (
	"time"

	"github.com/rsock-go/rnet/internal/engine/progress"
)

// A timer is guarded by its stream's lock. It costs nothing until it is started.
type timer struct {
	// fire takes the lock, and asks each timer whether it is due.
	fire func()
	// when is zero unless the timer is pending.
	when    time.Time
	runtime *time.Timer
}

// start is sure to fire, however short the wait.
func (t *timer) start(wait time.Duration) { t.startAt(time.Now(), wait) }

func (t *timer) startAt(now time.Time, wait time.Duration) {
	if t.when = now.Add(wait); t.runtime == nil {
		t.runtime = time.AfterFunc(wait, t.fire)
	} else {
		t.runtime.Reset(wait)
	}
}

func (t *timer) pending() bool { return !t.when.IsZero() }

func (t *timer) stop() {
	if t.pending() {
		t.runtime.Stop()
		t.when = time.Time{}
	}
}

// due reports, once, that the time has come. A firing for an earlier setting
// does not make it so.
func (t *timer) due() bool {
	if !t.pending() || time.Until(t.when) > 0 {
		return false
	}
	t.when = time.Time{}
	return true
}

func (s *Stream) checkTimers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readDeadline.due() {
		s.expire(&s.readDeadline, &s.reader)
	}
	if s.writeDeadline.due() {
		s.expire(&s.writeDeadline, &s.writer)
	}
	if s.peerTimeout.due() {
		s.checkPeer()
	}
	if s.keepAlive.timer.due() {
		s.checkKeepAlive()
	}
	if s.in.window.timer.due() {
		if s.in.window.review() {
			s.out.flagsOwed |= flagRetract
		}
		s.out.advance()
	}
}

type deadline struct {
	timer
	expired bool
}

func (s *Stream) expire(d *deadline, w *progress.Waiter) {
	d.expired = true
	s.wake(w)
}

// setDeadline needs no timer for a time in the past.
func (s *Stream) setDeadline(d *deadline, w *progress.Waiter, t time.Time) {
	if d.expired = false; t.IsZero() {
		d.stop()
	} else if now := time.Now(); t.After(now) {
		d.startAt(now, t.Sub(now))
	} else {
		d.stop()
		s.expire(d, w)
	}
}

func (s *Stream) SetDeadline(t time.Time) error {
	return s.set(func() {
		s.setDeadline(&s.readDeadline, &s.reader, t)
		s.setDeadline(&s.writeDeadline, &s.writer, t)
	})
}

func (s *Stream) SetReadDeadline(t time.Time) error {
	return s.set(func() { s.setDeadline(&s.readDeadline, &s.reader, t) })
}

func (s *Stream) SetWriteDeadline(t time.Time) error {
	return s.set(func() { s.setDeadline(&s.writeDeadline, &s.writer, t) })
}

// peerChecks is how many timers in a row make up a wait for the peer. A pause of
// this whole process, in which it could not be heard, then uses up only one.
const peerChecks = 4

// A peerTimeout bounds a wait for the peer.
type peerTimeout struct {
	timer
	period time.Duration
	// silent counts the checks since the last sign of progress.
	silent int
}

func (p *peerTimeout) start(total time.Duration) {
	p.period, p.silent = total/peerChecks, 0
	p.timer.start(p.period)
}

// renew starts the count again with the next check.
func (p *peerTimeout) renew() { p.silent = -1 }

// extend follows a check, and starts the next unless that was the last.
func (p *peerTimeout) extend() bool {
	if p.silent++; p.silent < peerChecks {
		p.timer.start(p.period)
	}
	return p.silent < peerChecks
}
