package anchor

import (
	"fmt"
	"net"
	"syscall"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/leaf/optiononly"
)

var errForeignWrite = fmt.Errorf("%w: the program wrote to the descriptor while its stream was on a path", syscall.ECONNRESET)

// exposure is what follows from a program's having seen the anchor's descriptor.
// It may have read or written there, so the offsets then come from the kernel.
type exposure struct {
	// known says that the kernel's counts exceed ours by base, but for such bytes.
	known bool
	base  Traffic
	// rawRead and rawWritten say that a RawConn's call may account for them.
	rawRead, rawWritten bool
	// readsItself and writesItself say that the program uses the number that Control
	// gave it. That direction stays on the anchor.
	readsItself, writesItself bool

	// writing says that a RawConn's function has the anchor to write to.
	writing bool
	// movedBack says that a Control has taken the sender off its path.
	movedBack bool

	// fresh says that no read has begun since the last Control, and traffic is the stream's at that time.
	fresh   bool
	traffic uint64
}

func (c *Conn) expose() {
	if e := &c.exposure; !e.known && !c.handover.detached {
		e.known, e.base = true, c.socket.Traffic()
		e.base.Written -= int64(c.out.Written())
		e.base.Read -= int64(c.counts.anchorTaken)
	}
}

func (c *Conn) control(f func(fd uintptr)) error {
	if optiononly.Func(f) {
		return c.controlOptions(f)
	}
	if err := c.beforeControl(); err != nil {
		return err
	}
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.anchor.closed {
			c.socket.RecheckLinger()
		}
		if !c.out.Uncut() && !c.closing.done { // the sooner the reset, the fewer wrong bytes
			c.countForeignWrites()
		}
	}()
	return c.socket.Control(f)
}

// controlOptions exposes nothing, since f neither keeps the descriptor nor moves bytes.
func (c *Conn) controlOptions(f func(fd uintptr)) error {
	c.mu.Lock()
	err := c.controlError()
	if c.mu.Unlock(); err != nil {
		return err
	}
	return c.socket.Control(f)
}

func (c *Conn) controlError() error {
	switch {
	case c.closing.closed:
		return net.ErrClosed
	case c.anchor.closed:
		return c.brokenError("getsockopt")
	}
	return nil
}

func (c *Conn) prefaceDue() bool { return c.preface != nil && c.preface.Due() }

func (c *Conn) ruleOutPreface() error {
	if c.preface == nil {
		return nil
	}
	return c.preface.RuleOut()
}

func (c *Conn) beforeControl() error {
	if err := c.ruleOutPreface(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.controlError(); err != nil {
		return err
	}
	c.expose()
	if c.checkPath(); !c.exposure.movedBack && !c.out.Plain() && !c.anchor.failed && c.peerIsThere() {
		c.moveBack()
	}
	c.exposure.fresh, c.exposure.traffic = true, c.streamTraffic()
	return nil
}

// moveBack makes the sender plain for a program that may be about to write to the
// descriptor. If it does, the sender stays. If not, its later calls are taken to be as harmless.
func (c *Conn) moveBack() {
	c.exposure.movedBack = true
	c.settle()
	c.handover.leaving++
	c.steps(false)
	c.out.BeginRun()
	c.advance()
	c.handover.leaving--
	c.sendNote(note{kind: noteHeader}, nil)
}

// streamTraffic changes with each byte that the program reads or writes through this connection.
func (c *Conn) streamTraffic() uint64 {
	read, _ := c.intake()
	return read + c.sent()
}

func (c *Conn) idleSinceControl() bool {
	return c.exposure.fresh && c.exposure.traffic == c.streamTraffic()
}

// engage precedes the reader's first look at a path, and reports whether it may have one.
func (c *Conn) engage() bool {
	e := &c.exposure
	// A program that polls the descriptor calls Read only for bytes that are there.
	if e.known && !c.in.waited && !c.anchor.failed && !c.closing.closed && c.handover.request == nil {
		return false
	}
	if e.known && !e.readsItself && !c.anchor.closed {
		now := c.socket.Traffic()
		if foreign := now.Read - e.base.Read - int64(c.counts.anchorTaken); foreign > 0 {
			e.readsItself = !e.rawRead || now.Over
			c.in.TookAnchor(int(foreign))
			if now.Over {
				foreign--
			}
			c.counts.anchorReceived += uint64(foreign)
		}
	}
	c.in.engaged = !e.readsItself
	return c.in.engaged
}

// countsOnPosition reports whether a step is right only if nobody else has written to the anchor.
func countsOnPosition(step rules.SendStep) bool {
	return step == rules.Seek || step == rules.ProposeCut || step == rules.WriteHeader || step == rules.FinishAnchor || step == rules.FinishPath
}

// countForeignWrites reports whether it has found any.
func (c *Conn) countForeignWrites() bool {
	e, o := &c.exposure, &c.out
	if c.anchor.closed || c.handover.detached {
		return false
	}
	foreign := c.socket.Traffic().Written - e.base.Written - int64(o.Written())
	if foreign <= 0 {
		return false
	}
	if o.OnPath() {
		c.recall()
	}
	if !o.WroteElsewhere(uint64(foreign)) {
		c.fail(errForeignWrite)
	}
	o.dropDelivered()
	c.counts.anchorSent += uint64(foreign)
	if e.writesItself = !e.rawWritten; e.writesItself && !c.anchor.failed && c.path != nil {
		o.SetPath(rules.PathSilent)
	}
	return true
}
