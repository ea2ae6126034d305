package anchor

import (
	"bytes"
	"errors"
	"slices"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// minTrim is the length from which the log is worth asking TCP what it has delivered.
const minTrim = 64 << 10

// outgoing is the sender's rules, and the log that they count.
type outgoing struct {
	rules.Sender
	log bytes.Buffer
	// trimAt is the length at which the log is next trimmed.
	trimAt int
	// stuck says that the path had no room for the last step.
	stuck bool
}

// dropDelivered makes the log as long as the rules say.
func (o *outgoing) dropDelivered() { o.log.Next(o.log.Len() - o.Logged()) }

// allOnPath reports whether the path has been given every byte that may not have arrived.
func (o *outgoing) allOnPath() bool { return o.OnPath() && o.Logged() == 0 }

// advance takes the steps that need no Write, and wakes the calls that may go on.
func (c *Conn) advance() {
	c.steps(false)
	c.writable.send()
	c.settled.send()
}

// steps takes the sender's steps until one would block or needs the Write's
// bytes, and returns that one or Idle.
func (c *Conn) steps(writing bool) rules.SendStep {
	if c.closing.done {
		return rules.Idle
	}
	defer c.keepTicking()
	c.checkPath()
	c.sendNotes()
	if c.out.Ended() {
		c.settle()
	}
	for c.out.stuck = false; ; {
		step := c.out.Next(writing)
		if c.exposure.known && countsOnPosition(step) && c.countForeignWrites() {
			continue
		}
		if step == rules.WriteAnchor || step == rules.WritePath || step == rules.ProposeCut && c.out.Logged() == 0 {
			return step
		}
		if !c.take(step) {
			return rules.Idle
		}
	}
}

// take reports whether the step has changed anything.
func (c *Conn) take(step rules.SendStep) bool {
	o := &c.out
	switch step {
	case rules.Recall:
		c.recall()
	case rules.Guard, rules.Unguard:
		c.socket.Guard(step == rules.Guard)
		o.SetGuard(step == rules.Guard)
	case rules.FinishAnchor:
		_ = c.socket.CloseWrite() // a failure is an event too
		o.FinishedAnchor()
	case rules.Seek:
		return c.seek()
	case rules.ProposeCut:
		return c.proposeCut(o.log.Bytes()) > 0
	case rules.Resend:
		n := c.path.TryWrite(o.log.Bytes()[:o.Resendable()])
		if o.stuck = n < o.Resendable(); n > 0 {
			o.Resent(n)
			o.dropDelivered()
		}
		return !o.stuck
	case rules.FinishPath:
		_ = c.path.CloseWrite() // the path's end is news too
		o.FinishedPath()
	case rules.WriteHeader:
		n, ok, _ := c.writeSocket(o.Header())
		o.WroteHeader(n)
		return ok
	case rules.Flush:
		n, ok, _ := c.writeData(o.log.Bytes()[o.Logged()-o.Unsent():])
		o.Flushed(n)
		c.wroteAnchor(n)
		return ok
	default:
		return false
	}
	return true
}

func (c *Conn) recall() {
	o := &c.out
	offset, unacknowledged := c.path.Recall()
	o.Recalled(offset, len(unacknowledged))
	o.log = *bytes.NewBuffer(slices.Concat(unacknowledged, o.log.Bytes()))
}

func (c *Conn) seek() bool {
	c.trimLog()
	if c.out.stuck = !c.path.Seek(c.out.First()); c.out.stuck {
		return false
	}
	c.out.Sought()
	c.movedToPath()
	c.tickSoon()
	return true
}

func (c *Conn) proposeCut(p []byte) int {
	o := &c.out
	cut := o.NextCut(p[0])
	n := c.path.ProposeCut(stream.Cut(cut), p)
	if o.stuck = n == 0; n > 0 {
		o.ProposedCut(cut, n)
		o.dropDelivered()
	}
	return n
}

// settle ends a run of Writes to the path, if the peer has them all.
func (c *Conn) settle() {
	if c.out.Unsettled() {
		if offset, ok := c.path.Pause(); ok {
			c.out.Settled(offset)
		}
	}
}

// writeData is writeSocket for the stream's bytes.
func (c *Conn) writeData(p []byte) (n int, ok bool, err error) {
	if marker, doubted := c.out.Doubt(); doubted {
		var first [1]byte
		if _, ok := guarded.Copy(first[:], p); ok && first[0] == marker {
			c.fail(ErrDoubt)
			return 0, true, nil
		}
	}
	return c.writeSocket(p)
}

// writeSocket reports false if it would block. Its only error is EFAULT.
func (c *Conn) writeSocket(p []byte) (n int, ok bool, err error) {
	switch n, err = c.socket.Write(p); {
	case err == nil || errors.Is(err, errFault):
		return n, true, err
	case errors.Is(err, ErrWouldBlock):
		return 0, false, nil
	}
	c.failAnchor(err)
	return 0, true, nil
}

// wroteAnchor follows each write of the program's bytes.
func (c *Conn) wroteAnchor(n int) {
	if n == 0 {
		return
	}
	c.counts.anchorSent += uint64(n)
	c.movedToAnchor()
	c.wantPath()
	if c.out.dropDelivered(); c.out.Logged() >= max(c.out.trimAt, minTrim) {
		c.trimLog()
	}
}

func (c *Conn) trimLog() {
	o := &c.out
	if o.Logged() > 0 && !c.anchor.failed {
		o.Delivered(c.socket.Unacknowledged())
		o.dropDelivered()
	}
	o.trimAt = 2 * o.Logged()
}
