package shm

import (
	"context"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

const (
	hangGuard  = 60 * time.Second
	bufferSize = 32 << 10
	endless    = ibv.EndlessRNRRetry
)

var anyLoopback = netip.MustParseAddrPort("127.0.0.1:0")

func TestMain(m *testing.M) {
	if os.Getenv(hiddenPeersVariable) != "" {
		peerCredUnreliable = func(int) bool { return true }
	}
	if addr := os.Getenv(childVariable); addr != "" {
		runEchoServer(netip.MustParseAddrPort(addr))
	}
	leakcheck.Main(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newProvider behaves alike whatever the host's overcommit mode.
func newProvider(users ...int) *Provider {
	p := must(New(Config{Users: users}))
	p.strictOvercommit = func() (bool, error) { return false, nil }
	return p
}

func listen(t testing.TB, addr netip.AddrPort, opts ibv.ListenOptions) ibv.Listener {
	t.Helper()
	ln, err := newProvider().Listen(addr, opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), hangGuard)
	t.Cleanup(cancel)
	return ctx
}

func resolve(t testing.TB, p *Provider, dst netip.AddrPort) ibv.Endpoint {
	t.Helper()
	e, err := p.Resolve(bounded(t), dst, ibv.DialOptions{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = e.Close() })
	return e
}

func receiveFrom[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(hangGuard):
		require.FailNow(t, "nothing came")
		panic("unreachable")
	}
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, hangGuard, time.Millisecond)
}

// outliveEarlierLinks is for a test that reads a ration. A link gives its part back in the background.
func outliveEarlierLinks(t testing.TB) {
	t.Helper()
	eventually(t, func() bool { return ration.Mappings.Used() == 0 })
}

// A side is what a program keeps for one device.
type side struct {
	*link
	pd      ibv.PD
	cq      ibv.CQ
	srq     ibv.SRQ
	mr      ibv.MR
	removed chan ibv.Event
	list    [1]ibv.SGE
	sends   [1]ibv.SendRequest
	recvs   []ibv.RecvRequest
}

func newSide(device ibv.Device) *side {
	device.Retain()
	l, _ := device.(*link)
	s := &side{link: l, pd: must(device.AllocPD()), removed: make(chan ibv.Event, 1)}
	s.cq = must(device.CreateCQ(ibv.CQConfig{Entries: 1 << 20}))
	s.srq = must(s.pd.CreateSRQ(ibv.SRQConfig{Depth: recvSlots, Discardable: true}))
	s.mr = must(s.pd.AllocMR(recvSlots*bufferSize, ibv.AccessLocalWrite))
	device.Subscribe(func(e ibv.Event) { s.removed <- e })
	return s
}

func (s *side) close() {
	for _, err := range []error{s.srq.Close(), s.cq.Close(), s.mr.Close(), s.pd.Close()} {
		must(0, err)
	}
	s.Release()
}

func (s *side) buffer(id uint64) []byte { return s.mr.Bytes()[id*bufferSize:][:bufferSize] }

// post offers count buffers, starting with number first.
func (s *side) post(first, count uint64) {
	s.recvs = s.recvs[:0]
	for id := first; id < first+count; id++ {
		s.recvs = append(s.recvs, ibv.RecvRequest{ID: id, SGE: ibv.SGE{Buf: s.buffer(id), Key: s.mr.LocalKey()}})
	}
	must(s.srq.PostRecv(s.recvs))
}

func (s *side) send(c *conn, id uint64, flags ibv.SendFlags, message []byte) {
	s.list[0].Buf = message
	s.sends[0] = ibv.SendRequest{ID: id, Flags: flags | ibv.SendInline, List: s.list[:]}
	must(c.qp.PostSend(s.sends[:]))
}

// await sleeps until count completions have come, so that a lost ring shows.
func (s *side) await(t testing.TB, count int) []ibv.Completion {
	t.Helper()
	var late atomic.Bool
	defer time.AfterFunc(hangGuard, func() { late.Store(true); s.cq.Wake() }).Stop()
	got := make([]ibv.Completion, count)
	for n := 0; ; {
		require.NoError(t, s.cq.Arm())
		if n += must(s.cq.Poll(got[n:])); n == count {
			return got
		}
		require.NoError(t, s.cq.Wait())
		require.False(t, late.Load(), "%d of %d completions came", n, count)
	}
}

func (s *side) pollOnce() []ibv.Completion {
	got := make([]ibv.Completion, 2*recvSlots)
	return got[:must(s.cq.Poll(got))]
}

type conn struct {
	ibv.Endpoint
	qp           ibv.QP
	disconnected chan ibv.Event
}

func (s *side) newConn(e ibv.Endpoint) *conn {
	qp := must(e.CreateQP(s.pd, ibv.QPConfig{CQ: s.cq, SRQ: s.srq, SendDepth: 64, MaxSGE: 16}))
	return &conn{e, qp, make(chan ibv.Event, 1)}
}

func (c *conn) params(rnrRetry uint8) ibv.ConnParams {
	return ibv.ConnParams{RNRRetry: rnrRetry, RNRDelay: time.Millisecond, OnEvent: func(e ibv.Event) {
		if e.Type == ibv.EventDisconnected {
			c.disconnected <- e
		}
	}}
}

func (c *conn) close() {
	_ = c.qp.Close()
	_ = c.Close()
}

// A rig is both ends of one link.
type rig struct {
	t              testing.TB
	provider       *Provider
	listener       ibv.Listener
	dialer, server *side
	conns          []*conn
}

func newRig(t testing.TB) *rig { return newRigOn(t, listen(t, anyLoopback, ibv.ListenOptions{})) }

func newRigOn(t testing.TB, ln ibv.Listener) *rig {
	r := &rig{t: t, provider: newProvider(), listener: ln}
	t.Cleanup(func() {
		for _, c := range r.conns {
			c.close()
		}
		for _, s := range []*side{r.dialer, r.server} {
			if s != nil {
				s.close()
			}
		}
	})
	return r
}

// prepare returns a dialing end that is ready for Connect.
func (r *rig) prepare() *conn {
	e := must(r.provider.Resolve(bounded(r.t), r.listener.Addr(), ibv.DialOptions{}))
	if r.dialer == nil {
		r.dialer = newSide(e.Device())
	}
	c := r.dialer.newConn(e)
	r.conns = append(r.conns, c)
	return c
}

func (r *rig) start(ctx context.Context, c *conn, rnrRetry uint8) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := c.Connect(ctx, c.params(rnrRetry))
		result <- err
	}()
	return result
}

func (r *rig) connect(rnrRetry uint8) (dialed, accepted *conn) {
	dialed = r.prepare()
	result := r.start(bounded(r.t), dialed, rnrRetry)
	e := must(r.listener.Accept())
	if r.server == nil {
		r.server = newSide(e.Device())
	}
	accepted = r.server.newConn(e)
	r.conns = append(r.conns, accepted)
	require.NoError(r.t, e.Accept(accepted.params(rnrRetry)))
	require.NoError(r.t, <-result)
	return dialed, accepted
}

// carries shows that a fresh connection works.
func (r *rig) carries() {
	r.t.Helper()
	a, _ := r.connect(endless)
	r.server.post(0, 1)
	r.dialer.send(a, 0, 0, []byte("alive"))
	got := r.server.await(r.t, 1)[0]
	require.Equal(r.t, "alive", string(r.server.buffer(got.ID)[:got.Len]))
}
