package simulation

import (
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/rsock"
)

const (
	// callsLimit is the fake time by which every call has returned. It covers
	// the faults, a keepalive period and the retries after it.
	callsLimit = 30 * time.Second
	// releaseLimit covers a closed connection that goes on trying alone.
	releaseLimit = 70 * time.Second
)

// A world is a scenario as it is played, inside one synctest bubble.
type world struct {
	*scenario
	t     *testing.T
	hosts []*host
	talks []*talk
	// running counts dialers, accepted ends and faults.
	running atomic.Int32
	// byTag finds the talk of an accepted connection.
	byTag [256]atomic.Pointer[talk]
}

type host struct {
	*ibvtest.Host
	plan     hostPlan
	addr     netip.AddrPort
	stack    *rsock.Stack
	listener *rsock.Listener
	vanished atomic.Bool
	// calls is how many verbs calls the host made before the repairs.
	calls int64
}

// play runs a scenario and checks the promise.
func play(t *testing.T, s *scenario) *world {
	w := &world{scenario: s, t: t}
	fabric := ibvtest.NewFabric(t, s.fabric)
	for i := range s.hosts {
		w.addHost(fabric, i)
	}
	defer w.abandon()

	for _, plan := range s.talks {
		w.newTalk(plan, s.faults)
	}
	for _, f := range s.faults {
		w.spawn(func() { w.inject(f) })
	}
	w.playTalks(w.talks)
	for _, f := range s.faults {
		if f.kind == failedCall {
			w.awaitRelease() // the calls that release a device get their turn too
		}
	}
	for _, h := range w.hosts {
		h.calls = h.Counters().Calls
	}
	for _, f := range s.faults {
		w.repair(f)
	}
	time.Sleep(2 * w.tick()) // the event of the last fault may be on its way
	w.checkRecovery()
	for _, h := range w.hosts {
		assert.NoError(t, h.listener.Close())
	}
	w.awaitRelease()
	return w
}

func (w *world) addHost(fabric *ibvtest.Fabric, i int) {
	addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)}), 7000)
	h := &host{Host: fabric.Host(addr.Addr()), plan: w.scenario.hosts[i], addr: addr}
	for _, f := range w.faults {
		if f.kind == failedCall && f.host == i {
			h.FailCall(f.call)
		}
	}
	var err error
	h.stack, err = rsock.NewStack(h.Host, h.plan.stack)
	require.NoError(w.t, err)
	cfg := rsock.ListenConfig{Config: h.plan.conn}
	if h.listener, err = h.stack.Listen(addr, cfg); err != nil {
		require.ErrorContains(w.t, err, "injected")
		h.listener, err = h.stack.Listen(addr, cfg)
	}
	require.NoError(w.t, err)
	w.hosts = append(w.hosts, h)
	go func() {
		for {
			c, err := h.listener.AcceptConn()
			if err != nil {
				return
			}
			w.spawn(func() { w.byTag[(*stream.Handle)(c).Stream().Tag()[0]].Load().ends[1].run(c) })
		}
	}()
}

func (w *world) spawn(task func()) {
	w.running.Add(1)
	go func() {
		defer w.running.Add(-1)
		task()
	}()
}

func (w *world) playTalks(talks []*talk) {
	for _, t := range talks {
		w.byTag[t.number].Store(t)
		w.spawn(t.dial)
	}
	w.await("calls are still blocked", callsLimit, func() bool { return w.running.Load() == 0 })
	w.await("closed connections still hold a QP", releaseLimit, func() bool {
		for _, h := range w.hosts {
			if len((*stack.Stack)(h.stack).Streams()) > 0 {
				return false
			}
		}
		return w.running.Load() == 0
	})
	for _, t := range talks {
		t.check()
	}
}

// checkRecovery dials each listener that is still on the network.
func (w *world) checkRecovery() {
	for to := range hostCount {
		from := (to + 1) % hostCount
		if w.hosts[from].vanished.Load() || w.hosts[to].vanished.Load() {
			continue
		}
		plan := talkPlan{pattern: halfClose, rounds: 1}
		for i, host := range []int{from, to} {
			plan.ends[i] = endPlan{host: host, seed: uint64(host), size: 1500, maxWrite: 1500, maxRead: 1500}
		}
		w.playTalks([]*talk{w.newTalk(plan, nil)})
	}
}

// awaitRelease waits for the stacks to give everything back unasked. The fabric
// itself finds objects left open, and the bubble goroutines left behind.
func (w *world) awaitRelease() {
	w.await("memory is still pinned", releaseLimit, func() bool {
		for _, h := range w.hosts {
			if used, _ := h.stack.PinnedMemory(); used != 0 || h.Counters().PinnedBytes != 0 {
				return false
			}
		}
		return true
	})
}

func (w *world) await(complaint string, limit time.Duration, reached func() bool) {
	start := time.Now()
	for step := w.tick(); ; step = min(4*step, time.Second) {
		if synctest.Wait(); reached() {
			return
		}
		if time.Since(start) > limit {
			break
		}
		time.Sleep(step)
	}
	for _, t := range w.talks {
		if t.dialErr == nil && (!t.ends[0].done || !t.ends[1].done) {
			w.t.Logf("connection %d\n  dialer: %v\n  acceptor: %v", t.number, t.ends[0], t.ends[1])
		}
	}
	for i, h := range w.hosts {
		w.t.Logf("host %d: %+v", i, h.stack.Stats())
	}
	w.t.Fatalf("%s after %v", complaint, limit)
}

// abandon frees what a failed scenario has left blocked.
func (w *world) abandon() {
	if !w.t.Failed() {
		return
	}
	for _, h := range w.hosts {
		h.Resume()
		go h.stack.Close() //nolint:errcheck // it may be what hangs
	}
	time.Sleep(releaseLimit)
}
