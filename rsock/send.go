package rsock

import (
	"cmp"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
	"github.com/rsock-go/rnet/rsock/ring"
)

// Each kind of request leaves slots of the send queue for the more urgent.
const (
	probeReserve = iota + 1 // FIN, or the probe that ends a reset, takes the last
	updateReserve
	dataReserve
)

const (
	// chainLength is how many segments share a doorbell. The device starts on
	// one chain while the next is being copied.
	chainLength        = 4
	defaultWriteBuffer = 2 << 20
)

// A sendSlot is a request on the send queue.
type sendSlot struct {
	buffer         *buffer // nil for a short message
	signaled, data bool
}

// sender is the outgoing half of a stream, under its lock.
type sender struct {
	sendWindow credits.SendWindow
	slots      ring.Ring[sendSlot]
	// maxPayload and maxShort are the most data in any message, and in a short
	// one, which needs no buffer from the pool.
	maxPayload, maxShort int
	short                shortMemory
	// flagsOwed go on the next message.
	flagsOwed wire.Flags
	// preambleToSend is what is left of Config.PreambleSent.
	preambleToSend int
	// unsignaled counts requests since the last signaled one. The others count
	// what is in slots.
	unsignaled, signaledInFlight, dataInFlight, buffersInFlight int
	writeBuffer                                                 int
	// peerCredits is what the peer offered.
	peerCredits int
	// dataNumber is the place, among the messagesSent, of the last that had data.
	messagesSent, dataNumber uint64
	// sendFailed says that a request has completed with an error.
	sendFailed bool
	// delay signals every data message, so that later writes gather behind it.
	delay bool

	// staged gathers small writes behind a signaled send. It has a credit and a
	// slot waiting, since nothing else is posted before it.
	staged    *buffer
	stagedLen int

	// queued says that the send pool owes a call of offerBuffer, and offered is
	// what that call brought.
	queued  bool
	offered *buffer

	sendLoan loan

	// chain[:chained] are built and not yet posted. It is empty outside c.mu.
	chain   [chainLength]ibv.SendRequest
	chained int
	lists   [chainLength + 1]ibv.SGE
}

func (s *sender) init(cfg *Config) {
	s.writeBuffer = cmp.Or(cfg.WriteBuffer, defaultWriteBuffer)
	s.preambleToSend = max(cfg.PreambleSent, 0)
}

func (c *stream) canSendData() bool {
	return c.credits.Allows(credits.Data) && !c.slots.Low(dataReserve)
}

// draftHeader writes the header of the next message, which piggybacks all that
// the peer is owed, and returns the window size in it. Nothing has changed until
// commitHeader.
func (c *stream) draftHeader(into []byte, kind wire.Type, length int) (window int) {
	_, owed := c.credits.Load()
	window = c.windowSize()
	flags := c.flagsOwed
	if kind == wire.Data && c.sendWindow.Room() == 0 {
		flags |= wire.Blocked
	}
	wire.PutHeader(into, kind, flags, uint16(owed), uint32(length), c.recvWindow.Limit(window))
	return window
}

// commitHeader spends a credit, which the caller knows to be there.
func (c *stream) commitHeader(kind wire.Type, purpose credits.Purpose, length, window int) {
	returned, _ := c.credits.Spend(purpose)
	before := c.recvWindow.Promised()
	c.recvWindow.Advertise(window)
	c.updateAllowance++
	c.messagesSent++
	c.finOwed, c.flagsOwed = false, 0
	switch kind {
	case wire.Data:
		c.dataNumber = c.messagesSent
		c.updateAllowance += 1 + int64(length/bytesPerUpdate)
		countData(length, &c.preambleToSend, &c.counts.BytesSent, &c.counts.SegmentsSent)
		if returned > 0 || c.recvWindow.Promised() != before {
			c.counts.UpdatesPiggybacked++
		}
	case wire.Update:
		c.counts.UpdatesAlone++
	}
}

// putHeader starts a message that is sure to be posted. Its window is already spent.
func (c *stream) putHeader(into []byte, kind wire.Type, purpose credits.Purpose, length int) {
	c.commitHeader(kind, purpose, length, c.draftHeader(into, kind, length))
}

// enqueue adds a request to the chain. A quarter of the queue never goes by
// unsignaled, so whoever waits for a slot has a completion coming.
func (c *stream) enqueue(op ibv.Op, flags ibv.SendFlags, list []ibv.SGE, slot sendSlot) {
	if c.unsignaled++; slot.signaled || c.unsignaled > c.slots.Cap()/4 {
		slot.signaled, c.unsignaled = true, 0
		flags |= ibv.SendSignaled
	}
	id, _ := c.slots.Allocate(slot)
	c.countInFlight(slot, 1)
	r := &c.chain[c.chained]
	r.ID, r.Op, r.Flags, r.List = c.sendID(id), op, flags, list
	c.chained++
}

func (c *stream) sendID(id ring.ID) uint64 { return sendBit | uint64(c.serial)<<32 | uint64(id) }

func (c *stream) countInFlight(slot sendSlot, n int) {
	if slot.signaled {
		c.signaledInFlight += n
	}
	if slot.data {
		c.dataInFlight += n
	}
	if slot.buffer != nil {
		c.buffersInFlight += n
	}
}

// post rings the doorbell for the chain.
func (c *stream) post() { c.endPost(c.qp.PostSend(c.chain[:c.chained])) }

func (c *stream) endPost(posted int, err error) {
	if err != nil {
		for range c.chained - posted {
			slot, _ := c.slots.Undo()
			slot.data = false // so that it stays unconfirmed
			c.retire(slot)
		}
		c.postFailed(err)
	}
	c.chained = 0
}

// enqueueBuffer chains the n bytes of data in b, whose window is already spent.
// The last of a chain is signaled, or its buffers would never come back.
func (c *stream) enqueueBuffer(b *buffer, n int, last bool) {
	c.putHeader(b.Buf, wire.Data, credits.Data, n)
	list := c.lists[c.chained:][:1]
	list[0] = ibv.SGE{Buf: b.Buf[:wire.HeaderSize+n], Key: b.Key}
	c.enqueue(ibv.OpSend, 0, list, sendSlot{buffer: b, signaled: last, data: true})
	if last {
		c.post()
	}
}

func (c *stream) sendStaged() {
	b := c.staged
	c.staged = nil
	c.setDepending(false)
	c.enqueueBuffer(b, c.stagedLen, true)
}

// sendProbe asks the peer's device for an acknowledgement. It needs no credit.
func (c *stream) sendProbe() {
	c.enqueue(ibv.OpProbe, 0, nil, sendSlot{signaled: true})
	c.post()
}

// advance sends whatever has been waiting for a credit, a slot or a completion.
// It is called after anything that may have supplied one.
func (c *stream) advance() {
	if c.phase != phaseOpen {
		return
	}
	if c.staged != nil {
		if c.signaledInFlight > 0 && c.ending == endNone && !c.credits.Allows(credits.Return) && !c.updateDue() {
			return
		}
		c.sendStaged()
	}
	if c.ending != endNone {
		c.advanceClose()
	}
	if c.phase != phaseOpen || c.slots.Low(updateReserve) {
		return
	}
	switch {
	case c.credits.Allows(credits.Return):
		c.sendControl(wire.Update, credits.Return, false)
	case c.updateDue() && c.credits.Allows(credits.Data):
		c.sendControl(wire.Update, credits.Data, false)
	}
}

// updateDue reports whether the peer waits for anything but credits.
func (c *stream) updateDue() bool {
	return c.finOwed || c.flagsOwed&^wire.Closed != 0 || c.windowUpdateDue()
}

// sent frees the requests that a completion finishes.
func (c *stream) sent(wc *ibv.Completion) {
	id := ring.ID(wc.ID)
	if wc.ID != c.sendID(id) {
		return // of an earlier connection with this QP number
	}
	if wc.Status != ibv.StatusSuccess {
		c.completionFailed(wc)
		// Requests end in order, so those before the first to fail succeeded.
		// A flush proves nothing: a device may skip the unsignaled ones.
		if !c.sendFailed && wc.Status != ibv.StatusFlushed {
			c.retireOldest(c.slots.Completed(id) - 1)
		}
		c.sendFailed = true
		return
	}
	before := c.dataInFlight
	c.retireOldest(c.slots.Completed(id))
	if c.closed && c.dataInFlight < before {
		c.noteDelivery()
	}
}

func (c *stream) retireOldest(n int) {
	for range n {
		slot, _ := c.slots.Free()
		c.retire(slot)
	}
}

func (c *stream) retire(slot sendSlot) {
	c.countInFlight(slot, -1)
	if slot.buffer != nil {
		c.device.sends.release(slot.buffer)
	}
}
