package rsock

import (
	"errors"
	"net"
	"os"
	"runtime"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/rsock/credits"
)

// Write sends p. It accepts only bytes that the peer has room for, so those it
// counts need nothing more from the peer's application to arrive.
func (c *Conn) Write(p []byte) (int, error) {
	c.writers.Lock()
	c.mu.Lock()
	n, err := c.write(p)
	c.endWrite()
	runtime.KeepAlive(c)
	if err != nil {
		return n, c.opError("write", err)
	}
	return n, nil
}

// endWrite releases c.mu and c.writers.
func (c *stream) endWrite() {
	if c.offered != nil {
		c.device.sends.release(c.offered)
		c.offered = nil
	}
	staged := c.staged != nil
	c.mu.Unlock()
	c.writers.Unlock()
	if staged {
		c.poller.rest()
	}
}

func (c *stream) write(p []byte) (n int, err error) {
	gather := len(p) < c.maxPayload
	for {
		if err := c.writeError(); err != nil {
			return n, err
		}
		if len(p) == 0 {
			return 0, nil
		}
		accepted, ok := c.accept(p[n:], gather)
		switch n += accepted; {
		case !ok:
			return n, os.NewSyscallError("write", syscall.EFAULT)
		case n == len(p):
			return n, nil
		case accepted == 0:
			c.waitToSend()
		default:
			// A long write lets completions and the reader in between segments.
			c.mu.Unlock()
			c.lockInTurn()
		}
	}
}

func (c *stream) writeError() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.writeDeadline.expired:
		return os.ErrDeadlineExceeded
	case c.ending != endNone:
		return os.NewSyscallError("write", syscall.EPIPE)
	case c.phase != phaseEnded:
		return nil
	}
	err := c.report("write")
	if c.finReceived && errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPROTO) {
		return os.NewSyscallError("write", syscall.EPIPE)
	}
	return err
}

func (c *stream) waitToSend() {
	switch {
	case c.phase != phaseOpen:
	case c.sendWindow.Room() == 0:
		c.counts.WindowStalls++
	case !c.credits.Allows(credits.Data):
		c.counts.CreditStalls++
	default:
		c.counts.BufferStalls++
	}
	c.wait(&c.writer)
}

// writable reports whether a blocked writer could do something now.
func (c *stream) writable() bool {
	return c.sendWindow.Room() > 0 && (c.staged != nil || c.canSendData())
}

// accept takes as much of p as can go without waiting, and reports false if it
// met memory that faults. With gather, the bytes may stay behind a signaled send
// for later ones to join them.
func (c *stream) accept(p []byte, gather bool) (n int, ok bool) {
	if c.phase != phaseOpen || !c.writable() {
		return 0, true
	}
	p = p[:min(len(p), c.sendWindow.Room())]
	if c.staged != nil {
		return c.stage(p)
	}
	direct := c.device.attr.CopiesOnPost
	gather = gather && c.signaledInFlight > 0
	if !direct && (gather || len(p) > c.maxShort) {
		var b *buffer
		b, direct = c.sendBuffer(len(p) > c.maxShort)
		switch {
		case b != nil && gather:
			return c.startStage(b, p)
		case b != nil:
			return c.sendChain(b, p)
		}
	}
	if !direct && len(p) > c.maxShort {
		return 0, true
	}
	if p = p[:min(len(p), c.maxShort)]; !c.sendShort(p) {
		return 0, false
	}
	return len(p), true
}

// fill copies the start of p into a buffer that has used bytes of data already.
func (c *stream) fill(b *buffer, used int, p []byte) (n int, ok bool) {
	return guarded.Copy(b.Buf[wire.HeaderSize+used:wire.HeaderSize+c.maxPayload], p)
}

// fillNew is fill for an empty buffer, which it frees if p faults.
func (c *stream) fillNew(b *buffer, p []byte) (n int, ok bool) {
	if n, ok = c.fill(b, 0, p); !ok {
		c.device.sends.release(b)
	}
	return n, ok
}

func (c *stream) startStage(b *buffer, p []byte) (n int, ok bool) {
	if n, ok = c.fillNew(b, p); ok {
		c.staged, c.stagedLen = b, 0
		c.setDepending(true)
		c.countStaged(n)
	}
	return n, ok
}

func (c *stream) stage(p []byte) (n int, ok bool) {
	n, ok = c.fill(c.staged, c.stagedLen, p)
	c.countStaged(n)
	return n, ok
}

func (c *stream) countStaged(n int) {
	c.sendWindow.Spend(n)
	if c.stagedLen += n; c.stagedLen == c.maxPayload {
		c.sendStaged()
	}
}

// sendChain copies p into b and further buffers, and posts them together.
func (c *stream) sendChain(b *buffer, p []byte) (total int, ok bool) {
	n, ok := c.fillNew(b, p)
	for n > 0 {
		c.sendWindow.Spend(n)
		total += n
		// The next is filled first: whether there is one decides how b is posted.
		var next *buffer
		var nextLen int
		if total < len(p) && c.roomForTwo() {
			if next = c.device.sends.take(); next != nil {
				nextLen, ok = c.fillNew(next, p[total:])
			}
		}
		c.enqueueBuffer(b, n, nextLen == 0)
		b, n = next, nextLen
	}
	return total, ok
}

// roomForTwo reports whether another segment could follow the one in hand.
func (c *stream) roomForTwo() bool {
	return c.chained+2 <= chainLength && c.credits.Spare() >= 2 && !c.slots.Low(dataReserve+1) &&
		c.mayHold(c.buffersInFlight+2)
}

func (c *stream) mayHold(buffers int) bool {
	return buffers == 1 || buffers*c.device.size.segment <= c.writeBuffer
}

// sendBuffer returns a buffer, or nil. If one is needed, the writer is then
// sure to be woken, unless stuck says that there is no point in waiting.
func (c *stream) sendBuffer(needed bool) (b *buffer, stuck bool) {
	switch {
	case c.offered != nil:
		b, c.offered = c.offered, nil
	case c.queued || !c.mayHold(c.buffersInFlight+1):
	case c.buffersInFlight > 0 || !needed:
		// Those who hold a buffer wait for their own, and leave the queue to
		// those who hold none.
		b = c.device.sends.take()
	default:
		b, stuck = c.device.sends.takeOrQueue(c)
		c.queued = b == nil && !stuck
	}
	return b, stuck
}

// offerBuffer ends the connection's turn in the send pool's queue. b is nil if
// the pool is stuck.
func (c *stream) offerBuffer(b *buffer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queued = false
	switch {
	case b == nil:
	case c.writer.woken() || c.offered != nil || c.phase != phaseOpen || !c.writable():
		c.device.sends.release(b)
	default:
		c.offered = b
	}
	c.wake(&c.writer)
}

// WriteBuffers writes the slices as one Write of them all would. Small ones
// share a message.
func (c *Conn) WriteBuffers(buffers [][]byte) (int64, error) {
	defer runtime.KeepAlive(c)
	scratch := getBlock(maxBlock)
	defer scratch.free()
	c.writers.Lock()
	c.mu.Lock()
	defer c.endWrite()

	var total int64
	for {
		var next []byte
		next, buffers = pack(scratch.bytes[:0], buffers)
		n, err := c.write(next)
		if call, ok := err.(*os.SyscallError); ok { //nolint:errorlint // write made it
			call.Syscall = "writev"
		}
		if total += int64(n); err != nil || len(buffers) == 0 {
			return total, c.opError("writev", err)
		}
	}
}

// pack joins the leading slices that fit in scratch, or returns the first alone,
// as it does one that faults.
func pack(scratch []byte, buffers [][]byte) (next []byte, rest [][]byte) {
	if len(buffers) == 1 || len(buffers) > 1 && len(buffers[0])+len(buffers[1]) > cap(scratch) {
		return buffers[0], buffers[1:]
	}
	for len(buffers) > 0 && len(scratch)+len(buffers[0]) <= cap(scratch) {
		n, ok := guarded.Copy(scratch[len(scratch):cap(scratch)], buffers[0])
		switch {
		case ok:
			scratch, buffers = scratch[:len(scratch)+n], buffers[1:]
		case len(scratch) > 0:
			return scratch, buffers
		default:
			return buffers[0], buffers[1:]
		}
	}
	return scratch, buffers
}

// SetWriteBuffer bounds the registered memory that the connection's sends may
// hold at a time. It always gets one segment.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.set(func() {
		c.writeBuffer = bytes
		c.wake(&c.writer)
	})
}

// SetNoDelay(false) holds back small writes while any earlier one is in flight,
// as Nagle's algorithm does. By default they wait only behind the few sends
// that ask for a completion. No write ever waits on a timer.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.set(func() { c.delay = !noDelay && !c.device.attr.CopiesOnPost })
}
