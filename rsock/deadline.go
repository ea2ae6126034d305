package rsock

import "time"

// A deadline is guarded by its owner's lock.
type deadline struct {
	expired bool
	// when is zero unless the timer is pending.
	when  time.Time
	timer *time.Timer
}

// An expirer is told that a timer fired. It takes the lock, and calls check on
// its deadlines.
type expirer interface{ checkDeadlines() }

// set moves the deadline. A time in the past costs no timer.
func (d *deadline) set(t time.Time, owner expirer) {
	if t.IsZero() {
		d.clear()
		return
	}
	now := time.Now()
	if left := t.Sub(now); left > 0 {
		d.start(now, left, owner)
		return
	}
	d.clear()
	d.expired = true
}

// start is sure to tell owner, however little is left.
func (d *deadline) start(now time.Time, left time.Duration, owner expirer) {
	d.expired, d.when = false, now.Add(left)
	if d.timer == nil {
		d.timer = time.AfterFunc(left, owner.checkDeadlines)
	} else {
		d.timer.Reset(left)
	}
}

func (d *deadline) clear() {
	if !d.when.IsZero() {
		d.timer.Stop()
	}
	d.expired, d.when = false, time.Time{}
}

// check reports whether the deadline has just expired. A timer that fired for
// an earlier setting does not make it so.
func (d *deadline) check() bool {
	if d.when.IsZero() || time.Until(d.when) > 0 {
		return false
	}
	d.expired, d.when = true, time.Time{}
	return true
}
