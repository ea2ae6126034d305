package queuepair

import (
	"cmp"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

var clientIP, serverIP = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

type host struct {
	*ibvtest.Host
	devices *Devices
	pinned  *buffers.Pinned
}

func (h *host) stats() *stats.Device { return h.devices.Stats()["sim0"] }

type world struct {
	t              *testing.T
	client, server *host
	listener       ibv.Listener
}

// simulate checks that the budgets come back, as the fabric does for its objects.
func simulate(t *testing.T, cfg ibvtest.Config, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		cfg.Memlock = cmp.Or(cfg.Memlock, 8<<20)
		fabric := ibvtest.NewFabric(t, cfg)
		newHost := func(ip netip.Addr) *host {
			pinned := buffers.NewPinned(cfg.Memlock)
			h := &host{fabric.Host(ip), NewDevices(pinned, sizing.Options{}), pinned}
			t.Cleanup(func() {
				h.devices.Close()
				assert.Equal(t, buffers.NewPinned(cfg.Memlock), pinned, "budgets after Close")
			})
			return h
		}
		w := &world{t: t, client: newHost(clientIP), server: newHost(serverIP)}
		var err error
		w.listener, err = w.server.Listen(netip.AddrPortFrom(serverIP, 1), ibv.ListenOptions{})
		require.NoError(t, err)
		defer w.listener.Close()
		test(t, w)
	})
}

// An end is an Owner that logs its calls.
type end struct {
	QueuePair
	lock            progress.Mutex
	spy             spyQP
	calls, messages []string
	deliveries      int
	// verdict is the error of OnMessage.
	verdict error
}

func (e *end) OnMessage(message []byte, _ *buffers.Buffer) (bool, error) {
	e.calls, e.messages = append(e.calls, "message"), append(e.messages, string(message))
	return false, e.verdict
}

func (e *end) OnCompletions(delivered bool) {
	if delivered {
		e.deliveries++
	}
}

func (e *end) OnDraining() { e.logIn(Draining, "draining") }
func (e *end) OnEnded()    { e.logIn(Ended, "ended") }
func (e *end) OnShare()    {}
func (e *end) OnPortDown() {}

func (e *end) OnReleased() { e.do(func() { e.logIn(Ended, "released") }) }

func (e *end) logIn(state State, call string) {
	if e.State() != state || e.lock.TryLock() {
		panic(call + " in the wrong state, or without the lock")
	}
	e.calls = append(e.calls, call)
}

func (e *end) do(f func()) {
	e.lock.Lock()
	defer e.lock.Unlock()
	f()
}

// step is do, and all that follows from it at once.
func (e *end) step(f func()) {
	e.do(f)
	synctest.Wait()
}

func (e *end) postShort(message string, send Send) {
	e.PostShort(append(e.NextShort(0), message...), send)
}

func (e *end) chainBuffers(messages ...string) {
	for i, message := range messages {
		b := e.Pools().Send.Take()
		e.ChainBuffer(b, copy(b.Buf, message), i == len(messages)-1)
	}
}

// A spyQP notes the ids of sends. With err set, it takes none and refuses them.
type spyQP struct {
	ibv.QP
	ids []uint64
	err error
}

func (s *spyQP) PostSend(requests []ibv.SendRequest) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	for _, request := range requests {
		s.ids = append(s.ids, request.ID)
	}
	return s.QP.PostSend(requests)
}

type spyEndpoint struct {
	ibv.Endpoint
	spy *spyQP
}

func (e spyEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (_ ibv.QP, err error) {
	e.spy.QP, err = e.Endpoint.CreateQP(pd, cfg)
	return e.spy, err
}

func (w *world) create(h *host, endpoint ibv.Endpoint) (*end, error) {
	e := &end{}
	err := e.Create(w.t.Context(), h.devices, spyEndpoint{endpoint, &e.spy}, &e.lock, e)
	if err != nil {
		_ = endpoint.Close()
	}
	return e, err
}

func (w *world) resolve() ibv.Endpoint {
	endpoint, err := w.client.Resolve(w.t.Context(), w.listener.Addr(), ibv.DialOptions{})
	require.NoError(w.t, err)
	return endpoint
}

// dialer returns a queue pair of the client's that has yet to connect.
func (w *world) dialer() *end {
	e, err := w.create(w.client, w.resolve())
	require.NoError(w.t, err)
	return e
}

func (w *world) connect() (a, b *end) {
	a, accepted := w.dialer(), make(chan *end)
	go func() {
		endpoint, err := w.listener.Accept()
		require.NoError(w.t, err)
		b, err := w.create(w.server, endpoint)
		require.NoError(w.t, err)
		assert.NoError(w.t, b.EndSetup(b.Accept([]byte("welcome"))))
		accepted <- b
	}()
	reply, err := a.Connect(w.t.Context(), nil)
	require.NoError(w.t, a.EndSetup(err))
	require.Contains(w.t, string(reply), "welcome")
	b = <-accepted
	a.step(func() {
		assert.Equal(w.t, Connecting, a.State())
		assert.True(w.t, a.Establish())
	})
	return a, b
}

// idle lets the bubble's time pass, and then whatever it set off.
func idle(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
