package stream_test

import (
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/leaf/census"
	"github.com/rsock-go/rnet/rsock"
)

// A liveWorld is a host that talks to itself on the real clock.
type liveWorld struct {
	t *testing.T
	node
}

func newLiveWorld(t *testing.T) *liveWorld {
	ip := netip.MustParseAddr("10.0.0.1")
	w := &liveWorld{t, node{Host: ibvtest.NewFabric(t, ibvtest.Config{Memlock: 1 << 30, RetryTimeout: time.Minute}).Host(ip)}}
	var err error
	w.stack, err = rsock.NewStack(w.Host, rsock.StackConfig{MemoryLimit: 1 << 30})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.stack.Close()) })
	w.ln, err = w.stack.Listen(netip.AddrPortFrom(ip, 0), rsock.ListenConfig{})
	require.NoError(t, err)
	return w
}

func (w *liveWorld) connect() (p pair) {
	var err error
	p.a, err = w.stack.Dial(w.t.Context(), addrPort(w.ln.Addr()), rsock.DialConfig{})
	require.NoError(w.t, err)
	p.b, err = w.ln.AcceptConn()
	require.NoError(w.t, err)
	return p
}

func TestCollectorTakesBackWhatTheProgramDropped(t *testing.T) {
	for name, drop := range map[string]func(*testing.T, pair){
		"open":                     func(*testing.T, pair) {},
		"ended, with bytes unread": func(t *testing.T, p pair) { require.NoError(t, p.a.Close()) },
		"closed, with a Peek out": func(t *testing.T, p pair) {
			_, err := p.b.Peek()
			require.NoError(t, err)
			require.NoError(t, p.b.Close())
		},
		"closed, with a Borrow out": func(t *testing.T, p pair) {
			_, err := p.b.Borrow()
			require.NoError(t, err)
			require.NoError(t, p.b.Close())
		},
	} {
		t.Run(name, func(t *testing.T) {
			w, before := newLiveWorld(t), census.Open()["MR"]
			func() {
				p := w.connect()
				send(t, p.a, content(0, 1<<20))
				drop(t, p)
			}()
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				runtime.GC()
				pinned, _ := w.stack.PinnedMemory()
				assert.Equal(t, []int64{0, 0, 0, before},
					[]int64{pinned, w.grownWindows(), w.unreadMemory(), census.Open()["MR"]})
			}, time.Minute, 10*time.Millisecond)
		})
	}
}

func TestLoanKeepsItsConnection(t *testing.T) {
	w := newLiveWorld(t)
	p := w.connect()
	send(t, p.a, content(0, 5000))
	loan, err := p.b.Peek()
	require.NoError(t, err)
	for range 3 {
		runtime.GC()
	}
	assert.Equal(t, content(0, 5000), loan.Bytes)
	require.NoError(t, loan.Release(5000))
}
