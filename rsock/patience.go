package rsock

import (
	"errors"
	"time"
)

const (
	// closePatience is how long Close waits without a sign of progress.
	closePatience = time.Second
	// finPatience is how long it waits when FIN alone has not arrived, and
	// stalledFinPatience the same once a Close has waited in vain for that host.
	finPatience, stalledFinPatience = 50 * time.Millisecond, time.Millisecond
	// orphanPatience is how long the connection then goes on trying alone, and
	// orphanFinPatience the same if Close has told the program that all is well.
	orphanPatience, orphanFinPatience = 30 * time.Second, 15 * time.Minute
	// patienceChecks is how many looks make up a wait. A pause of this whole
	// process, in which no progress could be seen, then uses up only one.
	patienceChecks = 4
)

// patience bounds a stream's waits for its peer, under the stream's lock: first
// for the handshake, and later for what Close has to deliver.
type patience struct {
	phaseDeadline deadline
	// period is the time between looks, and stillChecks counts the looks since
	// the last sign of progress.
	period      time.Duration
	stillChecks int
	// finWait is set until the first look of Close, which comes after it.
	finWait time.Duration
	// orphaned says that Close has stopped waiting, and stalled that the device
	// counts that against the peer's host.
	orphaned, stalled bool
}

func (c *stream) bePatient(total time.Duration) {
	c.period, c.stillChecks = total/patienceChecks, 0
	c.lookIn(c.period)
}

func (c *stream) lookIn(wait time.Duration) { c.phaseDeadline.start(time.Now(), wait, c) }

// startClosePatience ends, sooner or later, in a call of orphan.
func (c *stream) startClosePatience() {
	if c.linger > 0 {
		c.bePatient(time.Duration(min(c.linger, 1<<30)) * time.Second)
		return
	}
	c.period, c.stillChecks, c.finWait = closePatience/patienceChecks, 0, finPatience
	if c.device.hasStalled(c.peerHost) {
		c.finWait = stalledFinPatience
	}
	c.lookIn(c.finWait)
}

// noteDelivery renews the patience of Close. Only data's own progress may, so
// that neither a peer's updates nor this end's probes hold a closed connection open.
func (c *stream) noteDelivery() {
	if c.linger < 0 || c.orphaned {
		c.stillChecks = -1
	}
}

func (c *stream) phaseTimedOut() {
	finWait := c.finWait
	c.finWait = 0
	switch {
	case c.phase > phaseOpen:
	case finWait > 0 && c.unconfirmed():
		c.lookIn(c.period - finWait)
	case finWait == 0 && c.stillChecks < patienceChecks-1:
		c.stillChecks++
		c.lookIn(c.period)
	case c.phase == phaseAccepting:
		c.fail(&ProtocolError{errors.New("the dialer never finished the handshake")})
	case c.orphaned:
		c.fail(errAborted)
	default:
		c.stalled = true
		c.device.countStalled(c.peerHost, 1)
		c.orphan()
	}
}

// orphan leaves a closed connection to go on trying alone.
func (c *stream) orphan() {
	c.orphaned = true
	if c.unconfirmed() || c.completesEarly() {
		c.bePatient(orphanPatience)
	} else {
		c.bePatient(orphanFinPatience)
	}
	c.wake(&c.closer)
}
