package negotiate

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// roomPoll is how often a dial that waits for a queue pair takes one.
	roomPoll = 30 * time.Millisecond
	// maxUnusedRoom is how many paths it takes before it decides that the limit is another.
	maxUnusedRoom = 2
)

// insistOnOffer repeats an offer that found no room at this end, in the place of
// even a busy connection. That one can get a path again. A destination that has
// never answered sends no greeting without an offer, and so never gives one.
func (a *attempt) insistOnOffer(ctx context.Context, raw syscall.RawConn) {
	h := a.host
	if last := h.lackedRoom.Load(); !a.foundNoRoom() || last != nil && time.Since(*last) < firstBackoff {
		return
	}
	if a.heldPaths = h.countPaths(); a.heldPaths == 0 {
		return
	}
	limit := min(h.firstAnswerWait, a.waitLimit(ctx))
	wait, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for wait.Err() == nil {
		if a.roomMayHelp() {
			h.anchored.SeizeRoom(wait) // it finds none while other dials' offers hold all the room
		}
		a.why.causes = a.why.causes[:len(a.why.causes)-1]
		a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return c.transport == RDMA })
		if a.makeOffer(ctx, raw, RDMA); !a.foundNoRoom() {
			return
		}
		select {
		case <-wait.Done():
		case <-time.After(roomPoll):
		}
	}
	if limit == h.firstAnswerWait && ctx.Err() == nil { // an impatient dial speaks for no other
		h.lackedRoom.Store(new(time.Now()))
	}
}

// makeRoom takes an idle connection's path for an offer.
func (a *attempt) makeRoom(ctx context.Context) bool {
	return a.roomMayHelp() && a.host.anchored.MakeRoom(ctx)
}

// roomMayHelp reports false once the room that was made lies unused. Others may take it instead.
func (a *attempt) roomMayHelp() bool {
	return a.heldPaths == 0 || a.heldPaths-a.host.countPaths() < maxUnusedRoom
}

// countPaths counts the queue pairs that are paths on RDMA, or are to become so.
func (h *Host) countPaths() int {
	fast, err := h.stack(RDMA)
	if err != nil {
		return 0
	}
	return len(slices.DeleteFunc(fast.Streams(), func(s *stream.Stream) bool { return s.Tag() == nil }))
}

// foundNoRoom reports whether a limit of this end's has stopped the last offer.
func (a *attempt) foundNoRoom() bool {
	return a.stream == nil && errors.Is(a.why.causes[len(a.why.causes)-1].err, syscall.ENOBUFS)
}

// lackedLink reports a limit that has stopped an offer on shm, after it had found its listener.
func (c cause) lackedLink() bool {
	return c.transport == SHM && c.reason == ReasonNoMemory && !lacksDescriptorFor("socket", c.err)
}
