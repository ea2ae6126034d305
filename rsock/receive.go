package rsock

import (
	"errors"
	"fmt"
	"math"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
	"github.com/rsock-go/rnet/rsock/ring"
)

const (
	// holdThreshold is the payload from which a copy costs more than keeping
	// the buffer until Read.
	holdThreshold = 1024

	// An honest peer's updates answer what this end sent. It is allowed
	// firstUpdates, then one for each message's credit, and for the window one
	// for each segment and one for every bytesPerUpdate.
	firstUpdates, bytesPerUpdate = 256, 256
)

// receiver is the incoming half of a stream, under its lock.
type receiver struct {
	recvWindow credits.RecvWindow
	window     windowTuner
	inbox      inbox
	recvLoan   loan
	// readTwice counts the bytes in the inbox that the window has seen consumed.
	readTwice int
	// preambleToReceive is what is left of Config.PreambleReceived.
	preambleToReceive int

	finReceived, readClosed bool
	// reading says that a Read or Peek is under way.
	reading bool
	// peerClosed says that the peer has sent wire.Closed.
	peerClosed bool
	// finOwed says that the peer waits for the credit of its last message.
	finOwed bool
	// deaf drops every later message, since one before it was lost or bad.
	deaf            bool
	updateAllowance int64

	// Without an SRQ: the buffers on the QP's own receive queue, and the requests
	// that are about to be.
	posted  ring.Ring[*buffer]
	reposts []ibv.RecvRequest
}

func (r *receiver) init(unread *budget, cfg *Config) {
	r.inbox.memory = unread
	r.window.init(cfg.ReadBuffer)
	r.preambleToReceive = max(cfg.PreambleReceived, 0)
	r.updateAllowance = firstUpdates
}

// complete takes a run of the connection's completions. The caller holds the
// poller's token.
func (c *stream) complete(run []ibv.Completion) {
	if !c.mu.TryLock() {
		c.lockInTurn()
	}
	defer c.mu.Unlock()
	c.counts.Completions += uint64(len(run))
	for i := range run {
		if wc := &run[i]; wc.ID&sendBit != 0 {
			c.sent(wc)
		} else {
			c.received(wc)
		}
	}
	if err := c.postReceives(); err != nil {
		c.postFailed(err)
	}
	c.advance()
	if !c.inbox.empty() || c.finReceived {
		c.wake(&c.reader)
	}
	if !c.writer.woken() && c.writable() {
		c.wake(&c.writer)
	}
}

func (c *stream) lockInTurn() {
	c.handoff.Lock()
	c.mu.Lock()
	c.handoff.Unlock()
}

func (c *stream) received(wc *ibv.Completion) {
	b := c.completedBuffer(wc.ID)
	if b == nil {
		return // of an earlier connection with this QP number
	}
	var data []byte
	if wc.Status != ibv.StatusSuccess {
		c.deaf = true
		c.completionFailed(wc)
	} else if !c.deaf {
		var err error
		if data, err = c.takeMessage(wc, b); err != nil {
			c.deaf = true
			c.fail(&ProtocolError{err})
		}
	}
	if c.closed {
		data = nil
	}

	spare := b
	if len(data) >= holdThreshold && c.phase == phaseOpen {
		if c.device.shared != nil {
			spare = nil
		} else if other := c.spareReceiveBuffer(); other != nil {
			spare = other
		}
	}
	if spare == b {
		c.inbox.add(data, c.recvWindow.Unread())
	} else {
		b.holder.Store(c)
		held := c.inbox.push()
		held.data, held.buffer = data, b
	}
	switch {
	case c.device.shared == nil:
		c.queueReceive(spare)
	case spare != nil:
		c.poller.spent = append(c.poller.spent, spare)
	}
}

func (c *stream) completedBuffer(id uint64) *buffer {
	if c.device.shared != nil {
		return c.device.receives.lookup(id)
	}
	if _, b, ok := c.posted.Oldest(); ok && b.id == id {
		c.posted.Free()
		return b
	}
	return nil
}

// takeMessage checks a message, applies its header and returns its payload.
func (c *stream) takeMessage(wc *ibv.Completion, b *buffer) ([]byte, error) {
	if wc.Op != ibv.OpRecv || int(wc.Len) > len(b.Buf) {
		return nil, fmt.Errorf("a receive completed as operation %d with %d bytes", wc.Op, wc.Len)
	}
	if c.maxPayload == 0 {
		return nil, errors.New("message before the handshake was over")
	}
	var h wire.Header
	if err := h.Parse(b.Buf[:wc.Len]); err != nil {
		return nil, err
	}
	if h.Credits > 0 && c.closed && c.unconfirmed() {
		c.noteDelivery()
	}
	if err := c.credits.Received(int(h.Credits)); err != nil {
		return nil, err
	}
	if err := c.sendWindow.Extend(h.Limit); err != nil {
		return nil, err
	}
	c.keepAlive.heard = true

	switch {
	case (h.Type == wire.Open) != (c.listener != nil):
		return nil, fmt.Errorf("message type %d out of turn: the dialer opens, first and once", h.Type)
	case h.Type == wire.Open:
		c.opened()
	case h.Type == wire.Update:
		c.updateAllowance--
	case c.finReceived:
		return nil, fmt.Errorf("message type %d after FIN", h.Type)
	case h.Type == wire.Fin:
		c.finReceived, c.finOwed = true, c.completesEarly()
		c.trimWindow()
	default:
		if err := c.recvWindow.Arrived(int(h.Length)); err != nil {
			return nil, err
		}
		countData(int(h.Length), &c.preambleToReceive, &c.counts.BytesReceived, &c.counts.SegmentsReceived)
		c.windowUsed(int(h.Length), h.Flags&wire.Blocked != 0)
	}
	if h.Flags != 0 {
		c.takeFlags(h.Flags, h.Limit)
	}
	if h.Type == wire.Update && c.updateAllowance < 0 {
		return nil, errors.New("flood of control messages")
	}
	return b.Buf[wire.HeaderSize:wc.Len], nil
}

// takeFlags comes after the message's own data, which wire.Retracted does not bind.
func (c *stream) takeFlags(flags wire.Flags, limit uint64) {
	if flags&wire.Retract != 0 {
		c.sendWindow.Retract(limit)
		c.flagsOwed |= wire.Retracted
		c.updateAllowance-- // the answer earns the peer none
	}
	if flags&wire.Retracted != 0 {
		c.retracted()
	}
	if flags&wire.Closed != 0 {
		c.peerClosed, c.finOwed = true, c.completesEarly()
	}
}

// opened hands the connection to its listener. One that is already ending goes
// too: its dialer may have written and closed.
func (c *stream) opened() {
	c.listener.opened(c)
	c.listener = nil
	c.phaseDeadline.clear()
	c.setDepending(false)
	if c.phase == phaseAccepting {
		c.phase = phaseOpen
		c.scheduleKeepAlive()
	}
}

// spareReceiveBuffer returns a buffer to post in place of one kept for Read, or
// nil if readers have their share.
func (c *stream) spareReceiveBuffer() *buffer {
	d := c.device
	if int(d.held.Load()) >= d.size.spare {
		return nil
	}
	b := d.receives.getOne(math.MaxInt)
	if b != nil {
		d.held.Add(1)
	}
	return b
}

// releaseHeld gives back buffers that were kept for Read.
func (c *stream) releaseHeld(buffers ...*buffer) {
	d := c.device
	if d.shared == nil {
		d.held.Add(int32(-len(buffers)))
	}
	d.receives.putHeld(buffers)
	d.sweeper.start()
}

func (c *stream) queueReceive(b *buffer) {
	c.posted.Allocate(b)
	c.reposts = append(c.reposts, b.recvRequest())
}

// postReceives must come before the credits for those receives are returned.
func (c *stream) postReceives() (err error) {
	if len(c.reposts) > 0 && c.phase < phaseEnding {
		_, err = c.qp.PostRecv(c.reposts)
	}
	c.reposts = c.reposts[:0]
	return err
}

// evict moves the connection's unread bytes to ordinary memory.
func (c *stream) evict() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spill()
}

func (c *stream) spill() {
	c.counts.BytesSpilled += uint64(c.inbox.spill(c.recvWindow.Unread(), func(b *buffer) { c.releaseHeld(b) }))
}
