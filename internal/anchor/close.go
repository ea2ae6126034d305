package anchor

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// closeTimeout is how long Close waits without a sign of progress, and
	// orphanTimeout how long the connection then goes on alone.
	closeTimeout, orphanTimeout = time.Second, 15 * time.Minute
	// outlastPoll is how often a socket that waits for its last acknowledgement is looked at.
	outlastPoll = 20 * time.Millisecond
	// maxDrainReads keeps a peer that never stops from holding the lock.
	maxDrainReads = 64
)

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
	// lastTick is the length of the tick under way, and flushed what the anchor had taken before it.
	lastTick time.Duration
	flushed  uint64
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
	c.closing.reset = linger == 0 || c.closing.unread
	c.readers.Unlock()

	if !c.closing.reset {
		c.out.End()
	}
	if c.closing.patience, c.closing.renewTo = closeTimeout, closeTimeout; linger > 0 {
		c.closing.patience, c.closing.renewTo = time.Duration(min(linger, 1<<30))*time.Second, 0
	}
	safe := linger == 0 || c.awaitSafety()
	if err = c.closeError(); !safe && (err != nil || !c.anchor.failed) {
		err = failure.ErrUndelivered // unless the peer has left, and its path has not said so
	}
	if linger > 0 {
		c.awaitWhile(c.lingering)
	}
	if safe && !c.resending() {
		c.closeCarriers()
		return err
	}
	c.closing.orphaned, c.closing.patience, c.closing.renewTo = true, orphanTimeout, orphanTimeout
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.awaitSafety()
		c.awaitWhile(c.resending)
		c.closeCarriers()
	}()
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
	if c.keeper != nil {
		c.keeper.Closed()
	}
	if c.anchor.closed {
		return 0, nil
	}
	if linger = c.socket.Linger(); linger > 0 {
		_ = c.socket.SetLinger(-1) // or the kernel would wait as long again
	}
	return linger, nil
}

// hasUnread drops duplicates, and reports whether anything else has arrived.
func (c *Conn) hasUnread() bool {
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

// awaitSafety reports false if patience runs out with bytes at risk.
func (c *Conn) awaitSafety() bool {
	for {
		c.settle()
		switch c.steps(false); {
		case !c.out.AtRisk() || c.out.Broken():
			return true
		case c.closing.patience <= 0 || c.closing.orphaned && c.closing.unread:
			return false
		case c.out.Unsettled() && c.out.Logged() == 0:
			path := c.path
			c.mu.Unlock()
			waited := path.AwaitAcknowledgement()
			if c.mu.Lock(); waited || !c.out.Unsettled() {
				continue
			}
		}
		c.awaitNews()
	}
}

// awaitNews goes on dropping duplicates, for which the peer's own Close may be waiting.
func (c *Conn) awaitNews() {
	c.wait(c.settled, time.Time{})
	c.mu.Unlock()
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	c.closing.unread = c.closing.unread || c.hasUnread()
}

// resending reports whether the path has yet to be given the end of the stream,
// which the anchor has taken and may never deliver.
func (c *Conn) resending() bool {
	if c.local || c.path == nil || c.closing.reset || c.health.peerClosed || c.out.OnPath() && c.out.Logged() == 0 {
		return false
	}
	return c.anchor.failed || !c.health.silent && c.socket.Unacknowledged() > 0
}

// lingering reports whether the peer may lack some byte that a carrier can still bring.
func (c *Conn) lingering() bool {
	pathHasDelivered := !c.local && c.out.OnPath() && c.out.Logged() == 0 && !c.out.Unsettled()
	return c.resending() || !c.closing.reset && !c.anchor.failed && !pathHasDelivered && c.socket.Unacknowledged() > 0
}

func (c *Conn) awaitWhile(pending func() bool) {
	for pending() && c.closing.patience > 0 {
		c.awaitNews()
		c.closing.reset = c.closing.unread
	}
}

// watchClose follows each tick, and is told the length of the next.
func (c *Conn) watchClose(progressed bool, next time.Duration) {
	cl := &c.closing
	flushed := cl.flushed != c.counts.anchorSent
	progressed, cl.flushed = progressed && !c.out.stuck || flushed, c.counts.anchorSent
	if cl.patience -= cl.lastTick; progressed && cl.renewTo > 0 {
		cl.patience = cl.renewTo
	}
	// A reader that leaves the window shut gets the rest as it would on TCP. Once
	// the anchor takes no more, the reader's next invitation brings the path back.
	cl.avoidsPath = cl.avoidsPath && flushed || c.out.stuck && cl.lastTick > 0 && c.out.AtRisk()
	if cl.lastTick = next; cl.patience <= 0 && c.path != nil {
		c.path.Divert()
	}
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

// closeCarriers releases c.mu while it waits for the paths.
func (c *Conn) closeCarriers() {
	reset := c.closing.reset || c.out.AtRisk()
	endsOnPath, paths, newest := c.out.OnPath() && c.out.Logged() == 0, slices.Clone(c.paths), c.path
	if c.closing.done = true; c.timer != nil {
		c.timer.Stop()
	}
	if reset {
		c.closeSocket(true)
	}
	if c.health.silent && !c.anchor.failed {
		newest = nil
	}
	c.out.log = bytes.Buffer{}
	c.mu.Unlock()
	delivered := false
	for _, path := range paths {
		if path == newest && !reset {
			delivered = path.Leave() && endsOnPath
		} else {
			path.Reset()
		}
	}
	c.mu.Lock()
	c.group.remove(c)
	if !delivered && c.mayGetDuplicates() && !c.anchor.closed && c.undelivered() {
		go c.outlastDuplicates()
	} else {
		c.closeSocket(false)
	}
}

// mayGetDuplicates reports whether the peer may doubt what its path has delivered.
// Within a host it does so only when a path ends.
func (c *Conn) mayGetDuplicates() bool { return c.counts.lostPath || c.counts.hadPath && !c.local }

// undelivered reports whether the anchor still holds the peer's last bytes, or the FIN.
func (c *Conn) undelivered() bool {
	return !c.anchor.failed && !c.anchor.finished && c.socket.Unacknowledged() > 0
}

// outlastDuplicates keeps the socket while the peer may send again what its path
// has delivered. That would draw a reset from a closed socket, and cut our own bytes short.
func (c *Conn) outlastDuplicates() {
	for polls := orphanTimeout / outlastPoll; ; polls-- {
		c.readers.Lock()
		c.mu.Lock()
		unread := c.hasUnread()
		c.readers.Unlock()
		if unread || polls == 0 || !c.undelivered() {
			c.closeSocket(unread)
			c.mu.Unlock()
			return
		}
		c.mu.Unlock()
		time.Sleep(outlastPoll)
	}
}

func (c *Conn) closeSocket(reset bool) {
	if c.anchor.closed {
		return
	}
	c.out.FailAnchor()
	if c.anchor.closed = true; reset {
		c.socket.Guard(true)
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	_ = c.socket.Close() // the descriptor is gone whatever it says
}

func (c *Conn) closeWrite() error {
	return c.shutdown(func() {
		if c.out.End(); c.path != nil {
			c.path.Divert()
		}
		c.advance()
	})
}

func (c *Conn) closeRead() error {
	return c.shutdown(func() {
		c.closing.readClosed = true
		c.wakeReader()
	})
}

func (c *Conn) shutdown(apply func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return net.ErrClosed
	}
	// A reset that only answers our duplicates follows the peer's FIN.
	if c.checkPath(); c.out.Broken() && !c.anchor.finished && !c.health.peerClosed && !errors.Is(c.brokenError("shutdown"), syscall.EPIPE) {
		return syscallError("shutdown", syscall.ENOTCONN)
	}
	apply()
	return nil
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
