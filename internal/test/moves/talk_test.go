package moves

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

// The longest that a byte may wait, and the same where every fault is reported, at either host.
const maxPause, heardPause = 2 * time.Second, 100 * time.Millisecond

// closeTimeout is a little less than Close waits for a reader that takes nothing.
const closeTimeout = 850 * time.Millisecond

// A talk is one connection, and the programs at its ends.
type talk struct {
	w      *world
	plan   talkPlan
	number int
	link   *anchortest.Link
	keeper anchortest.Keeper
	ends   [2]*end
	// pathless says that the programs began with no path.
	pathless bool
	replaced atomic.Bool
}

func (w *world) addTalk(plan talkPlan) {
	t := &talk{w: w, plan: plan, number: len(w.talks), link: anchortest.NewLink(plan.link)}
	t.keeper.Delay, w.talks = plan.rejoin, append(w.talks, t)
	for i, keeper := range []anchor.Keeper{&t.keeper, nil} {
		conn, err := anchor.New(anchor.Config{Socket: t.link.Ends[i], Group: &w.hosts[i].group, Network: "tcp", Transport: "rdma", Keeper: keeper})
		require.NoError(w.t, err)
		t.ends[i] = newEnd(t, i, conn)
	}
	t.ends[0].peer, t.ends[1].peer = t.ends[1], t.ends[0]
	t.keeper.Start(t.ends[0].conn, func() {
		if h := w.hosts[0]; !t.link.Ends[0].Closed() {
			w.door.Join(h.stack, stack.DialConfig{Config: h.conn}, byte(t.number), t.ends[0].conn) // traffic asks again
		}
	})
}

func (t *talk) String() string {
	return fmt.Sprintf("connection %d\n  dialer: %v\n  listener: %v", t.number, t.ends[0], t.ends[1])
}

func (t *talk) pathHarmed() bool { return t.pathless || t.w.harmsPaths() || t.detaches() }

func (t *talk) detaches() bool { return t.plan.ends[0].detachFrom+t.plan.ends[1].detachFrom > 0 }

// mustDetach says that nothing has kept e's peer from doing its part.
func (e *end) mustDetach() bool {
	t := e.talk
	return t.mustBeWhole() && len(t.w.faults) == 0 && !t.pathless && e.peer.detachFrom == 0 && !e.peerHadLeft
}

func (t *talk) mustBeWhole() bool {
	if t.w.harmsPaths() && errors.Is(errors.Join(t.ends[0].writeErr, t.ends[1].writeErr), anchor.ErrDoubt) {
		return false
	}
	return !t.plan.ends[0].abrupt() && !t.plan.ends[1].abrupt() && !t.w.exits() && (!t.w.anchorEnds() || !t.pathHarmed())
}

// oneCarrierWorks says that the two never fail together.
func (t *talk) oneCarrierWorks() bool { return !t.w.harmsAnchors() || !t.pathHarmed() }

// pauseLimit is for the bytes that e writes. Zero means none.
func (e *end) pauseLimit() time.Duration {
	switch t := e.talk; {
	case !t.mustBeWhole() || !t.oneCarrierWorks() || t.detaches():
		return 0
	case t.w.allReported():
		return heardPause
	}
	return maxPause
}

func (t *talk) check() {
	for _, e := range t.ends {
		if complaint := e.complaint(); complaint != "" {
			t.w.t.Errorf("end %d: %s\n%v", e.host, complaint, t)
		}
	}
}

func (e *end) complaint() string {
	t, peer := e.talk, e.peer
	stats, limit := e.conn.Stats(), peer.pauseLimit()
	switch {
	case e.corrupt:
		return "it read bytes that were not written"
	case e.read > int(peer.written.Load()):
		return "it read more than Write had counted"
	case e.sawEOF && e.read < peer.promised():
		return "a false EOF"
	case e.sawEOF && !peer.left.Load():
		return "EOF before the peer had ended"
	case !t.mustBeWhole():
		return ""
	case e.readErr != nil || e.writeErr != nil:
		return "a call failed"
	case e.closeErr != nil && (t.oneCarrierWorks() && peer.refusals == 0 && peer.stall < closeTimeout || !errors.Is(e.closeErr, failure.ErrUndelivered)):
		return "Close failed"
	case e.read != peer.size*t.plan.rounds || e.ending == halfClose && !e.sawEOF:
		return "bytes are missing"
	case e.refusals > 0 && e.mustDetach():
		return "Detach failed"
	case limit > 0 && e.longestPause > limit:
		return fmt.Sprintf("a byte waited for over %v", limit)
	case stats.BytesSent != uint64(e.written.Load()) || stats.BytesReceived != uint64(e.read):
		return fmt.Sprintf("Stats count %d bytes sent and %d received", stats.BytesSent, stats.BytesReceived)
	}
	return ""
}
