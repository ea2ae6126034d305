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
	r := c.beginRequest()
	c.readers.Lock()
	defer c.readers.Unlock()
	return c.detach(r, handoverTimeout)
}

// beginRequest has the reader let go of c.readers.
func (c *Conn) beginRequest() *request {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.handover.request != nil {
		earlier := c.handover.request.done
		c.mu.Unlock()
		<-earlier
		c.mu.Lock()
	}
	c.handover.request = &request{done: make(chan struct{})}
	c.wakeReader()
	return c.handover.request
}

// standAside lends c.readers to a Detach.
func (c *Conn) standAside() {
	for c.handover.request != nil {
		done := c.handover.request.done
		c.mu.Unlock()
		c.readers.Unlock()
		<-done
		c.readers.Lock()
		c.mu.Lock()
	}
}

// detachIfTaken precedes Close. Event loops copy the descriptor within Control, and
// then close the connection. Nothing shows that but the order of the calls.
func (c *Conn) detachIfTaken() {
	if !c.readers.TryLock() {
		return
	}
	defer c.readers.Unlock()
	var r *request
	c.mu.Lock()
	if c.idleSinceControl() && c.handover.request == nil && !c.closing.closed && !c.anchor.closed && c.socket.Linger() != 0 {
		r = &request{done: make(chan struct{})}
		c.handover.request = r
	}
	if c.mu.Unlock(); r != nil {
		_ = c.detach(r, takenTimeout) // else it closes as any other
	}
}

// detach ends r. Its caller holds c.readers.
func (c *Conn) detach(r *request, patience time.Duration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(r.done)
	c.in.direct = nil
	leave := c.beginLeaving()
	err := c.awaitPlain(r, &leave, patience)
	if err == nil && !c.handover.detached {
		c.becomePlain()
	} else if r.path != nil && r.path == c.path {
		c.sendNote(note{kind: noteRelease}, nil)
	}
	c.endLeaving(&leave)
	c.handover.request = nil
	c.advance()
	return err
}

func (c *Conn) awaitPlain(r *request, leave *leaving, patience time.Duration) error {
	var progress uint64
	for deadline := time.Now().Add(patience); ; c.wait(c.settled, deadline) {
		c.steps(false)
		switch {
		case c.closing.closed:
			return net.ErrClosed
		case c.in.lent.Standing() != 0:
			return loan.ErrBorrowed
		case c.handover.detached && len(c.in.again)+len(c.in.stash) == 0:
			return nil
		}
		exact, err := c.reclaim(r)
		if c.goOnLeaving(leave) {
			c.out.BeginRun()
		}
		switch c.steps(false); {
		case c.anchor.failed:
			return cmp.Or(c.anchor.fatal, errAnchorDead)
		case err != nil:
			return err
		case exact && c.out.Plain() && leave.left:
			return nil
		}
		if now := c.in.Position() + c.out.Written() - uint64(len(c.notes.out)); now != progress {
			progress, deadline = now, time.Now().Add(patience)
		} else if expired(deadline) {
			return errNoHandover
		}
	}
}

// becomePlain lets go of the paths, whose unread bytes the anchor has too.
func (c *Conn) becomePlain() {
	c.handover.detached, c.in.engaged = true, false
	c.in.Receiver = rules.Receiver{}
	c.out.StopKeeping()
	c.out.dropDelivered()
	c.dismissKeeper()
	if c.path != nil {
		c.sendNote(note{kind: noteGone}, nil)
	}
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
