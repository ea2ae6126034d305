package anchor

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// maxPaths bounds a connection's paths, the ended ones that hold unread bytes among them.
const maxPaths = 4

// ErrNotAttached is in the error of a Join that is not the stream's fault.
var ErrNotAttached = errors.New("the connection cannot take a new path")

// Why a connection has no path that works.
var (
	ErrYielded = fmt.Errorf("its queue pair went to a busier connection: %w", syscall.ENOBUFS)

	errSilent    = errors.New("the path does not answer")
	errPortDown  = errors.New("the path's port is down")
	errStopped   = errors.New("the path's queue pair has stopped")
	errPeerMoved = errors.New("the peer has left the path")
	errReplaced  = errors.New("another path has taken its place")
)

// health is how the newest path fares, or how it ended.
type health struct {
	// why is the last reason that a path could not serve, and cause its class.
	why   error
	cause Cause
	silence
	// stalls shuns a path that keeps stalling.
	stalls Backoff
	// joins counts the calls of Join, during which the peer may end the path because it has another.
	joins int
	// peerClosed says that the peer's program has, and peerLeft that the path ended by a disconnect.
	peerClosed, peerLeft bool
	// away says that a move to the anchor has been counted, and leaving that one is to be.
	away, leaving bool
}

// Join makes s the connection's path, in place of any other, once prove has
// succeeded. After an error s is still the caller's.
//
// Whichever end has its proof first ends the old path. So until Join returns, the
// loss of that does not break a connection that has no anchor.
func (c *Conn) Join(s *stream.Stream, prove func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A peer that got its proof would give up the old path for nothing.
	if err := c.refusal(); err != nil {
		return err
	}
	c.health.joins++
	c.mu.Unlock()
	err := prove()
	if c.mu.Lock(); err == nil {
		if err = c.refusal(); err == nil {
			c.attach(s)
		}
	}
	c.health.joins--
	c.readable.send()
	c.advance()
	return err
}

// expectsPath reports whether a join is under way that can still succeed.
func (c *Conn) expectsPath() bool { return c.health.joins > 0 && c.isOpen() }

// isOpen reports whether neither end has closed or detached the connection, and it has not broken.
func (c *Conn) isOpen() bool {
	return !c.closing.closed && !c.health.peerClosed && !c.out.Broken() && c.anchor.fatal == nil && !c.handover.over()
}

// refusal returns why the connection can take no new path, if it cannot.
func (c *Conn) refusal() error {
	c.checkPath()
	c.dropSpentPaths()
	switch {
	case c.closing.closed || c.health.peerClosed:
		return fmt.Errorf("%w: %w", ErrNotAttached, net.ErrClosed)
	case c.out.Broken() || c.anchor.fatal != nil:
		return fmt.Errorf("%w: %w", ErrNotAttached, syscall.ECONNRESET)
	case c.handover.over():
		return fmt.Errorf("%w: %w", ErrNotAttached, ErrDetached)
	case len(c.paths) == maxPaths:
		return fmt.Errorf("%w: too many of its paths hold unread bytes", ErrNotAttached)
	}
	return nil
}

func (c *Conn) attach(s *stream.Stream) {
	if c.path != nil {
		// A local peer counts what it has published as delivered, so it must be the one to end the path.
		if !c.local {
			c.path.Drop()
		}
		c.losePath(noCause, errReplaced)
	}
	s.Rename(c.names)
	s.Tie(c.reviewSoon)
	if c.options.applyTo(s); c.anchor.failed {
		s.DeclareSole()
	}
	c.path, c.paths, c.counts.peer = s, append(c.paths, s), s.Peer()
	c.health.silence, c.health.peerLeft = silence{doubted: time.Now()}, false
	if !c.counts.hadPath {
		c.counts.hadPath = true
		c.group.countPath(c.transport)
	}
	c.out.AddPath()
}

// dropSpentPaths forgets the ended paths that were never used, and those after one
// with a FIN, where the reader stops. The oldest is the reader's to drop.
func (c *Conn) dropSpentPaths() {
	fin := slices.IndexFunc(c.paths, (*stream.Stream).HasFIN)
	for i := len(c.paths) - 1; i > 0; i-- {
		if path := c.paths[i]; path != c.path && path.Ended() && (fin >= 0 && i > fin || !path.HasMarks()) {
			c.dropPath(i)
		}
	}
}

// reviewSoon hears a path, whose lock is held.
func (c *Conn) reviewSoon() {
	if !c.reviewing.Swap(true) {
		go func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.reviewing.Store(false)
			c.advance()
		}()
	}
}

// checkPath tells the rules the path's news, and returns its status.
func (c *Conn) checkPath() (status stream.Status) {
	h := &c.health
	defer c.nameTransport()
	if c.path == nil {
		c.noteNoPath()
	}
	if c.path == nil || c.closing.done {
		return status
	}
	status = c.path.Status()
	h.peerClosed, h.asking = h.peerClosed || status.PeerClosed, status.Asking
	if status.HasNotes {
		if c.takeNotes(); c.path == nil {
			return stream.Status{}
		}
	}
	if status.Cause != nil {
		c.endPath(status)
		return stream.Status{}
	}
	if status.Invited {
		c.out.Invite()
	}
	switch {
	case status.PortDown && !c.anchor.failed:
		c.suspect(CauseFailed, errPortDown)
		h.stalled = true
	case status.Shed != nil: // its end is near, and no failure
	case status.Draining:
		c.watchDrain()
	case h.silent && !status.Asking:
		h.endSilence()
	}
	// With the anchor gone there is nothing better than to wait.
	if c.anchor.failed || !h.silent && !c.avoidsPath() && (h.notBefore.IsZero() || time.Now().After(h.notBefore)) {
		c.out.SetPath(rules.PathLive)
	} else {
		c.out.SetPath(rules.PathSilent)
	}
	if status.HasAll {
		c.out.PathHasAll()
		c.out.dropDelivered()
	}
	return status
}

// avoidsPath reports whether the sender keeps off a path that works.
func (c *Conn) avoidsPath() bool {
	return c.closing.avoidsPath || c.handover.barred || c.handover.leaving > 0 || c.handover.detached || c.exposure.writesItself
}

func (c *Conn) endPath(status stream.Status) {
	h := &c.health
	h.peerLeft = failure.Ordinary(status.Cause) && status.Shed == nil
	cause, why := CauseFailed, status.Cause
	switch {
	case h.peerClosed || h.peerLeft && h.joins > 0:
		cause = noCause
	case status.Shed != nil:
		cause, why = CauseYielded, status.Shed
	case status.PeerYielded:
		cause, why = CauseYielded, ErrYielded
	}
	if c.losePath(cause, why); status.Lost {
		c.fail(lossOf(status))
	}
	if c.keeper != nil && !c.closing.closed {
		c.keeper.PathEnded(cause == CauseFailed && !c.peerHasGone())
	}
}

// losePath takes the sender off the newest path for good. The reader still drains it.
func (c *Conn) losePath(cause Cause, why error) {
	c.out.SetPath(rules.PathSilent)
	if c.leavePath(cause, why); c.out.OnPath() {
		c.recall()
	}
	c.path, c.counts.lostPath = nil, true
	c.notes, c.handover.barred = notes{}, false
	c.out.Lapse()
	c.noteNoPath()
}

// noteNoPath lets a path that has ended count as silent while its successor joins.
func (c *Conn) noteNoPath() {
	if !c.expectsPath() {
		c.out.SetPath(rules.PathGone)
	}
}

// leavePath notes why the sender's next bytes will go on the anchor.
func (c *Conn) leavePath(cause Cause, why error) {
	h := &c.health
	if h.why = why; c.out.OnPath() {
		h.cause, h.leaving = cause, cause != noCause
	}
}

// peerHasGone tells the peer's Close or exit from a failure of the path.
func (c *Conn) peerHasGone() bool {
	return c.health.peerClosed || c.health.peerLeft && c.anchor.hungUp
}

func (c *Conn) pathWorks() bool { return c.path != nil && !c.health.stalled }

// nameTransport leaves a connection that is over with the transport that it had.
func (c *Conn) nameTransport() {
	if !c.closing.closed {
		c.onPath.Store(c.pathWorks() || c.counts.hadPath && c.peerHasGone() && !c.handover.over())
	}
}

// wantPath follows traffic on the anchor.
func (c *Conn) wantPath() {
	if c.keeper != nil && c.needsPath() {
		c.keeper.PathWanted()
	}
}

func (c *Conn) needsPath() bool { return !c.pathWorks() && c.isOpen() }

// NeedsPath reports whether the connection is open, and has no path that works.
func (c *Conn) NeedsPath() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.checkPath()
	return c.needsPath()
}

// HasAnchor reports false once either end has found its anchor dead.
func (c *Conn) HasAnchor() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.hasAnchor()
}

func (c *Conn) hasAnchor() bool { return !c.anchor.failed && (c.path == nil || !c.path.IsSole()) }

// OnPath reports whether the connection has a path that works. It takes no lock.
func (c *Conn) OnPath() bool { return c.onPath.Load() }

// Transport is that of the connection's paths.
func (c *Conn) Transport() string { return c.transport }

// Why returns the reason that the connection has no path that works.
func (c *Conn) Why() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.health.why
}

// SetWhy gives the reason that another path could not be had.
func (c *Conn) SetWhy(why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.handover.over() {
		c.health.why = why
	}
}
