package negotiate

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
)

// roomPoll is how often a dial that waits for a queue pair asks for one.
const roomPoll = 30 * time.Millisecond

// insistOnOffer repeats an offer that found no room at this end, for long enough
// that a path which is idle now can be taken. It is for a destination that has
// never answered: with no offer there is no greeting, and so never a path.
func (a *attempt) insistOnOffer(ctx context.Context, raw syscall.RawConn) {
	h := a.host
	if last := h.lackedRoom.Load(); !a.foundNoRoom() || last != nil && time.Since(*last) < firstBackoff {
		return
	}
	if !slices.ContainsFunc(h.anchored.Conns(), func(c *anchor.Conn) bool { return c.OnPath() && c.Transport() == RDMA.String() }) {
		return
	}
	limit := min(h.firstAnswerWait, a.waitLimit(ctx))
	for began := time.Now(); a.foundNoRoom(); {
		if time.Since(began) >= limit {
			if limit == h.firstAnswerWait { // an impatient dial speaks for no other
				h.lackedRoom.Store(new(time.Now()))
			}
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(roomPoll):
		}
		a.why.causes = a.why.causes[:len(a.why.causes)-1]
		a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return c.transport == RDMA })
		a.makeOffer(ctx, raw, RDMA)
	}
}

// foundNoRoom reports whether a limit of this end's has stopped the last offer.
func (a *attempt) foundNoRoom() bool {
	return a.stream == nil && errors.Is(a.why.causes[len(a.why.causes)-1].err, syscall.ENOBUFS)
}
