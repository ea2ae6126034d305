package moves

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

const (
	// callsLimit is the fake time by which every call has returned.
	callsLimit = time.Minute
	// releaseLimit covers a closed path that goes on trying alone.
	releaseLimit = 70 * time.Second
)

// A world is a scenario as it is played, inside one synctest bubble.
type world struct {
	*scenario
	t     *testing.T
	hosts [2]*host
	door  anchortest.Door
	talks []*talk
	// steps has a channel for each that a fault waits for.
	steps     map[int]chan struct{}
	stepCount atomic.Int64
	// over is closed once the programs have ended. It cuts the faults short.
	over chan struct{}
}

type host struct {
	*ibvtest.Host
	hostPlan
	addr   netip.Addr
	stack  *stack.Stack
	group  anchor.Group
	exited atomic.Bool
}

// play runs a scenario and checks the promises.
func play(t *testing.T, s *scenario) *world {
	w := &world{scenario: s, t: t, steps: map[int]chan struct{}{}, over: make(chan struct{})}
	for _, f := range s.faults {
		w.steps[f.step] = make(chan struct{})
	}
	w.build()
	defer w.abandon()

	var programs, faults sync.WaitGroup
	for _, t := range w.talks {
		if !t.plan.late {
			t.keeper.Replace()
		}
	}
	for _, t := range w.talks {
		t.pathless = !t.ends[0].conn.OnPath()
		for _, e := range t.ends {
			programs.Go(e.run)
		}
	}
	for _, f := range s.faults {
		faults.Go(func() { w.inject(f) })
	}
	go func() {
		programs.Wait()
		close(w.over)
	}()
	if w.sleep(callsLimit) {
		w.fatal("calls are still blocked")
	}
	faults.Wait()
	w.awaitRelease()
	for _, t := range w.talks {
		t.check()
	}
	return w
}

func (w *world) build() {
	fabric := ibvtest.NewFabric(w.t, w.fabric)
	var err error
	for i, plan := range w.scenario.hosts {
		h := &host{hostPlan: plan, addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)})}
		h.Host, w.hosts[i] = fabric.Host(h.addr), h
		h.stack, err = stack.New(h.Host, plan.limits)
		require.NoError(w.t, err)
	}
	for _, plan := range w.scenario.talks {
		w.addTalk(plan)
	}
	h := w.hosts[1]
	w.door, err = anchortest.OpenDoor(h.stack, netip.AddrPortFrom(h.addr, 7000), stack.ListenConfig{Config: h.conn},
		func(number byte) *anchor.Conn { return w.talks[number].ends[1].conn })
	require.NoError(w.t, err)
}

// sleep reports false, at once, when the programs have ended.
func (w *world) sleep(d time.Duration) bool {
	select {
	case <-w.over:
		return false
	case <-time.After(d):
		return true
	}
}

// exit ends a host's process. What is left of it in this one can reach nobody.
func (w *world) exit(host int) {
	h := w.hosts[host]
	if h.exited.Swap(true) {
		return
	}
	for _, t := range w.talks {
		t.ends[host].leave()
		t.link.Ends[host].Exit()
	}
	_ = h.stack.Close()
	for _, t := range w.talks {
		anchor.ConnOf(t.ends[host].handle).Reset()
	}
}

// awaitRelease waits for everything to come back unasked. The fabric itself
// finds objects left open, and the bubble goroutines left behind.
func (w *world) awaitRelease() {
	w.await("a connection is still open", func() bool {
		for _, t := range w.talks {
			if !t.link.Ends[0].Closed() || !t.link.Ends[1].Closed() {
				return false
			}
		}
		return len(w.hosts[0].group.Conns())+len(w.hosts[1].group.Conns()) == 0
	})
	for _, t := range w.talks {
		t.keeper.Replace() // waits for an attempt that is under way
	}
	w.await("a path is still open", func() bool { return len(w.hosts[0].stack.Streams())+len(w.hosts[1].stack.Streams()) == 0 })
	if err := w.door.Close(); !w.hosts[1].exited.Load() {
		assert.NoError(w.t, err)
	}
	w.await("memory is still pinned", func() bool { return w.hosts[0].Counters().PinnedBytes+w.hosts[1].Counters().PinnedBytes == 0 })
}

func (w *world) await(complaint string, reached func() bool) {
	start := time.Now()
	for step := w.tick(); ; step = min(4*step, 5*time.Second) {
		if synctest.Wait(); reached() {
			return
		}
		if time.Since(start) > releaseLimit {
			w.fatal(complaint)
		}
		time.Sleep(step)
	}
}

func (w *world) fatal(complaint string) {
	synctest.Wait()
	for _, t := range w.talks {
		w.t.Log(t)
	}
	w.t.Fatal(complaint)
}

// abandon frees what a failed scenario has left blocked.
func (w *world) abandon() {
	if !w.t.Failed() {
		return
	}
	for i, h := range w.hosts {
		h.Resume()
		go w.exit(i)
	}
	time.Sleep(time.Hour)
}
