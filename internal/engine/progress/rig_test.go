package progress

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// A fakeCQ interrupts once for each Arm, and only for a new completion.
type fakeCQ struct {
	queue         chan ibv.Completion
	wake          chan error
	added         atomic.Uint64
	armed, closed atomic.Bool
	polls         atomic.Int64
	// These run at the start of their call, and fail it with their error.
	onPoll, onArm func() error
}

// add queues a completion for each of qps, with no interrupt. Ids count from 1.
func (c *fakeCQ) add(qps ...uint32) {
	for _, qp := range qps {
		c.queue <- ibv.Completion{ID: c.added.Add(1), QP: qp}
	}
}

// deliver is add with an interrupt, if the CQ is armed.
func (c *fakeCQ) deliver(qps ...uint32) {
	if c.add(qps...); c.armed.Swap(false) {
		c.Wake()
	}
}

// complete is deliver, and waits for what follows.
func (c *fakeCQ) complete(qps ...uint32) {
	c.deliver(qps...)
	synctest.Wait()
}

func (c *fakeCQ) Poll(into []ibv.Completion) (int, error) {
	c.polls.Add(1)
	if err := c.onPoll(); err != nil {
		return 0, err
	}
	n := min(len(into), len(c.queue))
	for i := range n {
		into[i] = <-c.queue
	}
	return n, nil
}

func (c *fakeCQ) Arm() error   { defer c.armed.Store(true); return c.onArm() }
func (c *fakeCQ) Wait() error  { return <-c.wake }
func (c *fakeCQ) Wake()        { c.wake <- nil }
func (c *fakeCQ) Close() error { c.closed.Store(true); return nil }

// A rig is a poller on an armed CQ, and an Owner that logs its calls.
type rig struct {
	*Poller
	cq *fakeCQ

	mu    sync.Mutex
	calls []string
}

func succeed() error { return nil }

func simulate(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{cq: &fakeCQ{queue: make(chan ibv.Completion, 1024), wake: make(chan error, 16), onPoll: succeed, onArm: succeed}}
		r.Poller = NewPoller(r.cq, r)
		defer r.Close()
		synctest.Wait()
		test(t, r)
	})
}

func (r *rig) log(call string, run ...ibv.Completion) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, wc := range run {
		call += fmt.Sprint(" ", wc.ID)
	}
	r.calls = append(r.calls, call)
}

// takeCalls returns those since it was last called.
func (r *rig) takeCalls() (calls []string) {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	calls, r.calls = r.calls, nil
	return calls
}

func (r *rig) Polled(b []ibv.Completion, empty bool) { r.log(fmt.Sprint("polled ", len(b), empty)) }
func (r *rig) Unclaimed(run []ibv.Completion)        { r.log("unclaimed", run...) }
func (r *rig) Dispatched()                           { r.log("dispatched") }
func (r *rig) Failed(err error)                      { r.log("failed: " + err.Error()) }

type handlerFunc func([]ibv.Completion)

func (f handlerFunc) Complete(run []ibv.Completion) { f(run) }

func (r *rig) logAs(name string) Handler {
	return handlerFunc(func(run []ibv.Completion) { r.log(name, run...) })
}

// A caller waits for the completions of one queue pair.
type caller struct {
	Waiter
	poller *Poller
	mu     Mutex
	// slept is what Wake last reported.
	slept bool
	brief bool
}

func (r *rig) caller(qp uint32) *caller {
	c := &caller{poller: r.Poller}
	r.Register(qp, c)
	return c
}

func (c *caller) Complete([]ibv.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.slept = c.poller.Wake(&c.Waiter, c.brief)
}

func (c *caller) wait(policy SpinPolicy) (slept bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.poller.Wait(&c.Waiter, &c.mu, &policy)
	return c.slept
}
