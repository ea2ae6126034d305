package anchor

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// closeTimeout is how long Close waits without a sign of progress, and
// orphanTimeout how long the connection then goes on alone.
const closeTimeout, orphanTimeout = time.Second, 15 * time.Minute

// maxDrainReads keeps a peer that never stops from holding the lock.
const maxDrainReads = 64

// closing is how far the program has closed the connection.
type closing struct {
	closed, readClosed bool
	// reset says that the peer is to get no EOF.
	reset bool
	// unread says that bytes have come which the program will never read. They end
	// the wait of an orphan, as they reset a socket that is closed.
	unread, orphaned bool
	// avoidsPath gives the anchor its turn.
	avoidsPath bool
	// patience is how much longer to wait. Progress renews it to renewTo, unless that is zero.
	patience, renewTo time.Duration
	// ticked says that the tick under way began after Close, and flushed is what the anchor had taken by then.
	ticked  bool
	flushed uint64
	// done says that the carriers are closed, or about to be.
	done bool
}

// Reset closes a connection that the program never had.
func (c *Conn) Reset() {
	_ = c.setLinger(0)
	_ = c.close()
}

// close waits until every byte is on the anchor or acknowledged. The kernel does the rest.
func (c *Conn) close() error {
	c.detachIfTaken()
	linger, err := c.stopCalls()
	if err != nil {
		return err
	}
	c.writers.Lock()
	c.writers.Unlock() //nolint:staticcheck // the last Write has left
	c.readers.Lock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closing.unread = linger != 0 && c.hasUnread()
	c.readers.Unlock()
	if c.closing.reset = linger == 0 || c.closing.unread; !c.closing.reset && !c.handover.detached {
		c.out.End()
	}

	if linger > 0 {
		c.closing.patience, c.closing.renewTo = time.Duration(min(linger, 1<<30))*time.Second, 0
	} else {
		c.closing.patience, c.closing.renewTo = closeTimeout, closeTimeout
	}
	safe := linger == 0 || c.awaitSafety()
	if err = c.closeError(); !safe && (err != nil || !c.anchor.failed) {
		err = failure.ErrUndelivered // unless the peer has left, and its path has not said so
	}
	if linger > 0 {
		c.awaitWhile(c.lingering)
	}
	if safe && linger < 0 && c.in.engaged && c.resending() {
		c.awaitNoDuplicates()
	}
	if safe && !c.resending() {
		c.closeCarriers()
	} else {
		c.orphan()
	}
	return err
}

// stopCalls ends every Read and Write, and takes over the linger.
func (c *Conn) stopCalls() (linger int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return 0, net.ErrClosed
	}
	c.checkPath()
	c.closing.closed, c.closing.patience = true, orphanTimeout
	for _, path := range c.paths {
		path.Shut()
	}
	c.readable.send()
	c.writable.send()
	c.settled.send()
	c.closeStandIns()
	if c.keeper != nil {
		c.keeper.Closed()
	}
	if c.anchor.closed {
		return 0, nil
	} else if c.handover.detached { // the socket may live on elsewhere, so the kernel decides
		return -1, nil
	}
	if linger = c.socket.Linger(); linger > 0 {
		_ = c.socket.SetLinger(-1) // or the kernel would wait as long again
	}
	return linger, nil
}

// hasUnread drops duplicates, and reports whether anything else has arrived.
func (c *Conn) hasUnread() bool {
	if c.handover.detached {
		return false
	}
	if c.in.again, c.in.direct = nil, nil; c.in.lent.Standing() != 0 {
		c.in.block = nil // the program may still look at it
		return true
	}
	c.anchor.readable = true
	from, err := c.findSource()
	// After the end of the stream, the anchor can hold only duplicates.
	for reads := 0; errors.Is(err, io.EOF) && c.anchorFront() == rules.AnchorReadable && reads < maxDrainReads; reads++ {
		c.dropStashed(len(c.in.stash))
		c.fillStash()
	}
	return from.ready
}

// closeError reports bytes that have been lost, unless the peer's leaving did it.
func (c *Conn) closeError() error {
	if c.closing.reset || !c.out.AtRisk() {
		return nil
	}
	if err := c.brokenError("close"); !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	return nil
}

// orphan leaves the connection to go on alone, once Close has stopped waiting.
func (c *Conn) orphan() {
	c.closing.orphaned, c.closing.patience, c.closing.renewTo = true, orphanTimeout, orphanTimeout
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.awaitSafety()
		c.awaitWhile(c.resending)
		c.closeCarriers()
	}()
}

// abandon closes a connection that the program has dropped, with whatever it had on loan.
func (c *Conn) abandon() {
	_ = c.close()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, path := range []*stream.Stream{c.lent.path, c.in.lent.path} {
		if path != nil {
			path.RecallLoans()
		}
	}
}
