package anchor

import (
	"errors"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

var errInRawRead = errors.New("a function of RawConn.Read is still running")

// A request is one call of Detach, or else a brief errand in the reader's place.
type request struct {
	done chan struct{}
	// brief says that Close waits for it.
	brief bool
	// path is where the last hold was asked for, and wantsCut whether a cut was too.
	path     *stream.Stream
	wantsCut bool
	answer   note
	// promised says that the peer's anchor has or will get all that follows its next header.
	promised bool
	// headerEnd is the position after that header, once the peer has been told to resume.
	headerEnd uint64
}

// inReadersPlace calls f with c.mu held, while no Read can go on.
func (c *Conn) inReadersPlace(brief bool, f func(*request) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.beginRequest(brief)
	defer c.endRequest()
	for end := time.Now().Add(handoverTimeout); c.in.raw.calling == onStandIn; c.wait(c.settled, end) {
		if expired(end) {
			return errInRawRead
		}
	}
	// A function that has the anchor may be the caller. Its reader will stand aside.
	if c.in.raw.calling != onAnchor {
		c.wakeReader()
		c.mu.Unlock()
		c.readers.Lock()
		c.mu.Lock()
		defer c.readers.Unlock()
	}
	c.in.direct = nil
	return f(r)
}

func (c *Conn) endRequest() {
	close(c.handover.request.done)
	c.handover.request = nil
	c.advance()
}

func (c *Conn) awaitRequest() {
	done := c.handover.request.done
	c.mu.Unlock()
	<-done
	c.mu.Lock()
}

func (c *Conn) beginRequest(brief bool) *request {
	for c.handover.request != nil {
		c.awaitRequest()
	}
	c.handover.request = &request{done: make(chan struct{}), brief: brief}
	return c.handover.request
}

// standAside lends c.readers to a Detach.
func (c *Conn) standAside() {
	for c.in.direct = nil; c.handover.request != nil; c.in.direct = nil {
		done := c.handover.request.done
		c.mu.Unlock()
		c.readers.Unlock()
		<-done
		c.readers.Lock()
		c.mu.Lock()
	}
}
