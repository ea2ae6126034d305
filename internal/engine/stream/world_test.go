package stream_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/rsock"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

const (
	// segment is a world's unless it has a MemoryLimit, and tightSegment that under a small one.
	segment, tightSegment = payload + wire.HeaderSize, tightPayload + wire.HeaderSize
	payload, tightPayload = 32 << 10, 16 << 10
	// stride and tightStride are the memory that their buffers take.
	stride, tightStride = payload + 4096, tightPayload + 64
	firstWindow         = 256 << 10
)

// A setup describes a fabric, and the two hosts that it starts with.
type setup struct {
	fabric ibvtest.Config
	stack  rsock.StackConfig
	conn   rsock.Config
	listen rsock.ListenConfig
}

// fixedWindow holds a writer back at the first window.
var fixedWindow = setup{conn: rsock.Config{ReadBuffer: firstWindow}}

// tight returns s with a memory limit that the fabric enforces too.
func (s setup) tight(limit int64) setup {
	s.fabric.Memlock, s.stack.MemoryLimit = limit, limit
	return s
}

// A world runs in a synctest bubble, so its clock moves only when every
// goroutine is blocked and its times are exact.
type world struct {
	setup
	t              *testing.T
	net            *ibvtest.Fabric
	hosts          byte
	client, server *node
}

// A node is a host with a stack and a wildcard listener.
type node struct {
	*ibvtest.Host
	stack *rsock.Stack
	ln    *rsock.Listener
	addr  netip.AddrPort
}

func simulate(t *testing.T, s setup, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		if s.stack.MemoryLimit == 0 && s.stack.SegmentSize == 0 {
			s.stack.SegmentSize = segment
		}
		s.conn.SpinTime = -1
		s.listen.Config = s.conn
		w := &world{setup: s, t: t, net: ibvtest.NewFabric(t, s.fabric)}
		w.client, w.server = w.node(s.stack), w.node(s.stack)
		test(t, w)
	})
}

// onBothQueues runs a test over an SRQ, and over per-QP receive queues.
func onBothQueues(t *testing.T, s setup, test func(*testing.T, *world)) {
	t.Helper()
	t.Run("SRQ", func(t *testing.T) { simulate(t, s, test) })
	s.stack.NoSRQ = true
	t.Run("per QP", func(t *testing.T) { simulate(t, s, test) })
}

func (w *world) nextIP() netip.Addr {
	w.hosts++
	return netip.AddrFrom4([4]byte{10, 0, 0, w.hosts})
}

func (w *world) node(cfg rsock.StackConfig, more ...netip.Addr) *node {
	ip := w.nextIP()
	n := &node{Host: w.net.Host(append([]netip.Addr{ip}, more...)...)}
	var err error
	n.stack, err = rsock.NewStack(n.Host, cfg)
	require.NoError(w.t, err)
	n.ln, err = n.stack.Listen(netip.MustParseAddrPort("[::]:0"), w.listen)
	require.NoError(w.t, err)
	n.addr = netip.AddrPortFrom(ip, addrPort(n.ln.Addr()).Port())

	// Keepalive would otherwise keep a hung test's clock running for ever.
	guard := time.AfterFunc(2*time.Hour, func() {
		w.t.Error("still blocked after two simulated hours")
		_ = n.stack.Close()
	})
	w.t.Cleanup(func() {
		guard.Stop()
		n.Resume()
		assert.NoError(w.t, n.stack.Close())
		used, _ := n.stack.PinnedMemory()
		assert.Zero(w.t, used, "budget in use after Close")
	})
	return n
}

func addrPort(addr net.Addr) netip.AddrPort { return netip.MustParseAddrPort(addr.String()) }

func engine(c *rsock.Conn) *stream.Stream { return (*stream.Handle)(c).Stream() }
func (n *node) engine() *stack.Stack      { return (*stack.Stack)(n.stack) }
func (n *node) streams() []*stream.Stream { return n.engine().Streams() }

// These are what the stack's budgets have in use.
func (n *node) unreadMemory() int64   { return n.engine().Unread().Blocks.Used() }
func (n *node) stalledWindows() int64 { return n.engine().Unread().Stalled.Used() }
func (n *node) grownWindows() int64   { return n.engine().Unread().Grown.Used() + n.stalledWindows() }

// stats are those of the node's first device.
func (n *node) stats() rsock.DeviceStats { return n.stack.Stats()[0] }

func (w *world) dial(from *node, to netip.AddrPort) (*rsock.Conn, error) {
	return from.stack.Dial(w.t.Context(), to, rsock.DialConfig{Config: w.conn})
}

// A pair is the dialer's and the acceptor's end of one connection.
type pair struct{ a, b *rsock.Conn }

func (w *world) link(from, to *node) pair {
	w.t.Helper()
	a, err := w.dial(from, to.addr)
	require.NoError(w.t, err)
	b, err := to.ln.AcceptConn()
	require.NoError(w.t, err)
	require.Equal(w.t, a.LocalAddr().String(), b.RemoteAddr().String())
	synctest.Wait()
	return pair{a, b}
}

func (w *world) connect() pair {
	w.t.Helper()
	return w.link(w.client, w.server)
}

func (w *world) connectMany(n int) []pair {
	w.t.Helper()
	pairs := make([]pair, n)
	for i := range pairs {
		pairs[i] = w.connect()
	}
	return pairs
}

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 9<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// content is up to 8 MiB that differ by seed. Callers must not change them.
func content(seed, n int) []byte { return noise()[seed%(1<<20):][:n:n] }

func send(t *testing.T, c *rsock.Conn, data []byte) {
	t.Helper()
	n, err := c.Write(data)
	assert.NoError(t, err)
	assert.Equal(t, len(data), n)
}

func expect(t *testing.T, c *rsock.Conn, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); assert.NoError(t, err) {
		assert.True(t, bytes.Equal(want, got), "wrong bytes")
	}
}

// exchange moves n bytes each way on every pair, all at once.
func exchange(t *testing.T, n int, pairs ...pair) {
	t.Helper()
	var wg sync.WaitGroup
	for i, p := range pairs {
		wg.Go(func() { send(t, p.a, content(2*i, n)) })
		wg.Go(func() { expect(t, p.b, content(2*i, n)) })
		wg.Go(func() { send(t, p.b, content(2*i+1, n)) })
		wg.Go(func() { expect(t, p.a, content(2*i+1, n)) })
	}
	wg.Wait()
}

// start runs call until it returns or blocks.
func start(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	synctest.Wait()
	return done
}

func readError(c *rsock.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

func startRead(c *rsock.Conn) <-chan error { return start(func() error { return readError(c) }) }

func startWrite(c *rsock.Conn, data []byte) <-chan error {
	return start(func() error {
		_, err := c.Write(data)
		return err
	})
}

// idle lets time pass, and then whatever it set off.
func idle(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func requireAs[E error](t *testing.T, err error) E {
	t.Helper()
	found, ok := errors.AsType[E](err)
	require.True(t, ok, "want a %T, got: %v", found, err)
	return found
}

// requireFatal checks that err ends a connection for good, with errno.
func requireFatal(t *testing.T, err, errno error) {
	t.Helper()
	require.ErrorIs(t, err, errno)
	require.False(t, requireAs[*net.OpError](t, err).Timeout(), err)
}

// requireAsOnTCP checks that err has the very shape of a failed system call's.
func requireAsOnTCP(t *testing.T, err error, call string, errno syscall.Errno) {
	t.Helper()
	require.Equal(t, os.NewSyscallError(call, errno), requireAs[*net.OpError](t, err).Err)
}
