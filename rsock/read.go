package rsock

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// The dispatch of a whole completion queue can wait for a stream's lock. So a
// copy of unlockedCopy bytes or more runs without it, and one Read makes
// shorter ones until they add up to maxLockedCopy.
const unlockedCopy, maxLockedCopy = 8 << 10, 64 << 10

// Read returns the bytes that have arrived, waiting only if there are none. It
// gives io.EOF only after every byte that the peer wrote before closing.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.read(p)
	runtime.KeepAlive(c)
	if err != nil {
		return 0, c.opError("read", err)
	}
	return n, nil
}

func (c *stream) read(p []byte) (n int, err error) {
	c.readers.Lock()
	c.mu.Lock()
	if len(p) > 0 || c.closed {
		c.reading = true
		if err = c.awaitBytes(); err == nil {
			if n = c.copyOut(p); n == 0 {
				err = os.NewSyscallError("read", syscall.EFAULT)
			}
		}
		c.reading = false
	}
	c.mu.Unlock()
	c.readers.Unlock()
	return n, err
}

// awaitBytes returns nil once the inbox has some.
func (c *stream) awaitBytes() error {
	for {
		switch {
		case c.closed:
			return net.ErrClosed
		case c.readDeadline.expired:
			return os.ErrDeadlineExceeded
		case c.recvLoan.out:
			return ErrBorrowed
		case !c.inbox.empty():
			return nil
		case c.finReceived:
			return io.EOF
		case c.phase == phaseEnded:
			return c.report("read")
		case c.readClosed:
			return io.EOF
		}
		c.wait(&c.reader)
	}
}

// copyOut moves bytes to p, and stops short where p faults.
func (c *stream) copyOut(p []byte) (n int) {
	// The window reopens only afterwards, so even a large p takes a part at a time.
	p = p[:min(len(p), pollBatch*c.device.size.segment)]
	for locked, ok := 0, true; ok && n < len(p) && !c.inbox.empty() && locked < maxLockedCopy; {
		var copied int
		if min(len(p)-n, len(c.inbox.first().data)) >= unlockedCopy && c.lendFirst() {
			first := c.inbox.pop()
			c.mu.Unlock()
			copied, ok = guarded.Copy(p[n:], first.data)
			c.mu.Lock()
			c.putBack(first, copied)
		} else {
			copied, ok = c.copyLocked(p[n:])
			locked += copied
		}
		n += copied
	}
	c.inbox.compact()
	c.consumed(n)
	return n
}

// copyLocked copies the first piece, and the short ones that follow it.
func (c *stream) copyLocked(p []byte) (n int, ok bool) {
	var emptied [pollBatch]*buffer
	buffers := emptied[:0]
	for more := true; more; {
		first := c.inbox.first()
		var copied int
		copied, ok = guarded.Copy(p[n:], first.data)
		if n += copied; copied < len(first.data) {
			first.data = first.data[copied:]
			break
		}
		if first.buffer != nil {
			buffers = append(buffers, first.buffer)
		} else {
			c.inbox.freeBlock(first.block)
		}
		c.inbox.drop()
		more = n < min(len(p), maxLockedCopy) && len(buffers) < cap(buffers) &&
			!c.inbox.empty() && len(c.inbox.first().data) < unlockedCopy
	}
	if len(buffers) > 0 {
		c.releaseHeld(buffers...)
	}
	return n, ok
}

// lendFirst makes the first piece safe to use without the lock, once popped and
// until putBack. It fails if too many registered buffers are out already.
func (c *stream) lendFirst() bool {
	d, b := c.device, c.inbox.first().buffer
	if b == nil {
		return true
	}
	if !d.receives.lend(b, d.size.spare/loanShare) {
		return false
	}
	b.holder.Store(nil)
	return true
}

// putBack drops n bytes of a lent piece. The rest is read again next.
func (c *stream) putBack(p piece, n int) {
	b := p.buffer
	if p.data = p.data[n:]; len(p.data) == 0 || c.closed {
		c.freePiece(p)
	} else if c.inbox.unpop(p); c.phase == phaseEnded {
		c.spill() // the device may be gone, and the memory with the loan
	} else if b != nil {
		b.holder.Store(c)
	}
	if b != nil {
		c.device.receives.endLoan(b)
	}
}

func (c *stream) freePiece(p piece) {
	if p.buffer != nil {
		c.releaseHeld(p.buffer)
	} else {
		c.inbox.freeBlock(p.block)
	}
}
