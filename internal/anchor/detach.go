package anchor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

const (
	// handoverTimeout is how long either end waits for the other's next step, and
	// takenTimeout the same where Close only guesses that it is worth the wait.
	handoverTimeout, takenTimeout = 2 * time.Second, 250 * time.Millisecond
)

// ErrDetached is why a connection is plain TCP for good.
var ErrDetached = errors.New("one end has taken the connection's descriptor")

var (
	errAnchorDead = fmt.Errorf("its TCP connection has failed: %w", syscall.ECONNRESET)
	errCopied     = fmt.Errorf("%w: a copy of the descriptor cannot have the stream", syscall.ECONNRESET)
	errNoHandover = errors.New("the peer did not help to put the stream back on kernel TCP in time")
)

// handover is how far either end has come in making the connection plain TCP.
type handover struct {
	detached, peerDetached bool

	// request is set during Detach, and serial counts the holds that it has asked for.
	request *request
	serial  uint32
	// leaving counts the calls that keep the sender off the path.
	leaving int

	// headerDue says that the peer has written a header, which no data may follow,
	// and dropping that a goroutine is on its way to take it.
	headerDue, dropping bool
	// exiting says that bytes given back might never be sent again.
	exiting bool
	// barred says that the peer keeps it off, and holdLeft how much longer a hold lasts.
	barred   bool
	holdLeft time.Duration
}

func (h *handover) over() bool { return h.detached || h.peerDetached }

func (c *Conn) file() (*os.File, error) {
	if err := c.Detach(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.anchor.closed {
		return nil, net.ErrClosed
	}
	return c.socket.File()
}

// Detach makes the connection plain TCP for good: the socket holds exactly the unread
// stream, and takes the next bytes as they are. After an error the connection goes on.
func (c *Conn) Detach() error {
	if err := c.ruleOutPreface(); err != nil {
		return err
	}
	return c.inReadersPlace(false, func(r *request) error { return c.detach(r, handoverTimeout, time.Time{}) })
}

// detachIfTaken precedes Close. Event loops copy the descriptor within Control, and
// then close the connection. Little shows that but the order of the calls.
func (c *Conn) detachIfTaken() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.exposure.known && c.handover.request != nil && c.handover.request.brief {
		c.awaitRequest()
	}
	if !c.exposure.known || c.handover.request != nil || c.handover.detached || c.closing.closed || c.anchor.closed {
		return
	}
	if !c.idleSinceControl() && (!c.anchorIsStream() || !c.out.Plain()) {
		return
	}
	if !c.readers.TryLock() { // a program that reads has not left the connection to a copy
		return
	}
	defer c.readers.Unlock()
	r := c.beginRequest(true) // another Close must not cut it short
	defer c.endRequest()
	c.in.direct = nil
	if c.detach(r, takenTimeout, time.Now().Add(closeTimeout)) == nil || c.anchor.closed || !c.socket.IsCopied() {
		return
	}
	// It is a guess no longer. A copy that cannot have the stream must not take what is left for it.
	if *r = (request{done: r.done, brief: true}); c.detach(r, handoverTimeout, time.Time{}) != nil {
		c.fail(errCopied)
	}
}

// detach gives up after patience without progress, or at limit if there is one.
func (c *Conn) detach(r *request, patience time.Duration, limit time.Time) error {
	leave := c.beginLeaving()
	defer c.endLeaving(&leave)
	err := c.awaitPlain(r, &leave, patience, limit)
	if err == nil && !c.handover.detached {
		c.becomePlain()
	} else if r.path != nil && r.path == c.path {
		c.sendNote(note{kind: noteRelease}, nil)
	}
	return err
}

func (c *Conn) awaitPlain(r *request, leave *leaving, patience time.Duration, limit time.Time) error {
	var progress uint64
	for deadline := time.Now().Add(patience); ; c.wait(c.settled, deadline) {
		c.steps(false)
		switch {
		case c.closing.closed:
			return net.ErrClosed
		case c.in.lent.Standing() != 0:
			return loan.ErrBorrowed
		case c.handover.detached && !c.in.hasInHand():
			return nil
		case c.anchor.failed: // before any hold is asked for
			return c.deadAnchorError()
		}
		exact, err := c.reclaim(r)
		if c.goOnLeaving(leave) && exact && c.peerIsThere() {
			c.out.BeginRun()
		}
		switch c.steps(false); {
		case c.anchor.failed:
			return c.deadAnchorError()
		case err != nil:
			return err
		case exact && leave.left && (c.out.Plain() || c.health.peerClosed && !c.out.AtRisk()):
			return nil
		}
		if now := c.in.Position() - uint64(len(c.notes.out)+c.out.Unsent()); now != progress && !expired(limit) {
			progress, deadline = now, time.Now().Add(patience)
		} else if expired(deadline) || expired(limit) {
			return errNoHandover
		}
	}
}

func (c *Conn) deadAnchorError() error { return cmp.Or(c.anchor.fatal, errAnchorDead) }

// peerIsThere reports false if the peer's socket may be closed with bytes still to
// deliver. A header would then draw a reset, and cut them short.
func (c *Conn) peerIsThere() bool {
	h := &c.health
	return !h.peerClosed && (!h.peerLeft || c.anchor.hungUp || errors.Is(h.why, ErrYielded))
}

// becomePlain lets go of the paths, whose unread bytes the anchor has too.
func (c *Conn) becomePlain() {
	c.handover.detached, c.in.engaged = true, false
	c.in.Receiver = rules.Receiver{}
	c.out.StopKeeping()
	c.out.dropDelivered()
	c.dismissKeeper()
	c.sendNote(note{kind: noteGone}, nil)
	for end := time.Now().Add(yieldTimeout); len(c.notes.out) > 0 && !c.closing.closed && !expired(end); {
		c.wait(c.settled, end)
	}
	if c.path != nil {
		c.losePath(noCause, ErrDetached)
	}
	for c.health.why = ErrDetached; len(c.paths) > 0; c.forgetPath(0) {
		path := c.paths[0]
		path.Yield()
		go func() {
			defer time.AfterFunc(yieldTimeout, path.Drop).Stop()
			<-path.Released()
			path.Reset()
		}()
	}
}
