package negotiate

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

const (
	// patience detects a hang, and says nothing about speed.
	patience = time.Minute
	// brief is for waits that are meant to run out.
	brief = 30 * time.Millisecond

	// serverHost is this package's own loopback address. An offer goes to the
	// shm name of a TCP port, which on 127.0.0.1 another package's test may hold.
	serverHost      = "127.82.78.3"
	anyLoopbackPort = serverHost + ":0"
)

var (
	serverFabricAddr   = netip.MustParseAddr("192.0.2.1")
	clientFabricAddr   = netip.MustParseAddr("192.0.2.2")
	strangerFabricAddr = netip.MustParseAddr("192.0.2.3")

	patient = DialConfig{NegotiationTimeout: patience}
)

// A process is a Host that lasts as long as its test.
type process struct {
	*Host
	t   *testing.T
	ctx context.Context
}

func newProcess(t *testing.T, cfg HostConfig) process {
	if cfg.Stack.MemoryLimit == 0 {
		cfg.Stack.MemoryLimit = 256 << 20
	}
	h := NewHost(cfg)
	t.Cleanup(func() { assert.NoError(t, h.Close()) })
	return process{h, t, t.Context()}
}

func (p process) Dial(network, address string, cfg DialConfig) (net.Conn, error) {
	cfg.Host = p.Host
	return Dial(p.ctx, network, address, cfg)
}

func (p process) Listen(network, address string, cfg ListenConfig) (net.Listener, error) {
	cfg.Host = p.Host
	return Listen(p.ctx, network, address, cfg)
}

func newSHM(t *testing.T) ibv.Provider {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	return provider
}

// newFabric never lets a send to a peer that has left time out ahead of the disconnect.
func newFabric(t *testing.T) *ibvtest.Fabric {
	return ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: 2 * patience})
}

// newAdapter returns a simulated machine. Its loopback addresses lead to
// itself, as do the kernel's, so processes that share it can negotiate.
func newAdapter(t *testing.T) *ibvtest.Host {
	return newFabric(t).Host(serverFabricAddr)
}

// onEachTransport runs body with a source of processes that have one fast transport.
func onEachTransport(t *testing.T, body func(t *testing.T, transport Transport, spawn func() process)) {
	t.Run("shm", func(t *testing.T) {
		body(t, SHM, func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) })
	})
	t.Run("rdma", func(t *testing.T) {
		adapter := newAdapter(t)
		body(t, RDMA, func() process { return newProcess(t, HostConfig{RDMA: adapter}) })
	})
}

func closing[C io.Closer](t *testing.T, c C, err error) C {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func (p process) listen(cfg ListenConfig) net.Listener {
	p.t.Helper()
	ln, err := p.Listen("tcp", anyLoopbackPort, cfg)
	return closing(p.t, ln, err)
}

// negotiator returns the state of a listener that serves more than TCP.
func negotiator(ln net.Listener) *listener {
	return ln.(*listenerHandle).listener
}

// These let a test use a negotiator in place of its listener.
func (l *listener) Accept() (net.Conn, error)     { return l.queue.Accept() }
func (l *listener) Addr() net.Addr                { return l.tcp.Addr() }
func (l *listener) SetDeadline(t time.Time) error { return l.queue.SetDeadline(t) }

// requireOfferTaken has l take an offer with no stream behind it.
func requireOfferTaken(t *testing.T, l *listener) {
	o := offerTo(l)
	_, err := l.takeOffer(RDMA, stack.Request{Remote: o.source, Tag: o.encode()})
	require.NoError(t, err)
}

func requireNoNegotiation(t *testing.T, l *listener) {
	t.Helper()
	require.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.negotiating+l.lines.held+len(l.lines.of)+len(l.late)+len(l.parked) == 0
	}, patience, time.Millisecond)
}

// untimed leaves no timer at p's listeners that could pass a test for them.
func (p process) untimed() process {
	p.offerLifetime, p.joinGrace, p.lateGrace = time.Hour, time.Hour, time.Hour
	return p
}

// freezeMemory keeps what p has remembered, however slowly a test runs.
func (p process) freezeMemory() {
	p.failures.mu.Lock()
	defer p.failures.mu.Unlock()
	for dst, f := range p.failures.table {
		if f.cause.slow() {
			f.until = f.until.Add(time.Hour)
			p.failures.table[dst] = f
		}
	}
}

func setOption(level, option, value int) func(string, string, syscall.RawConn) error {
	return onSocket(func(fd int) error { return syscall.SetsockoptInt(fd, level, option, value) })
}

func onSocket(set func(fd int) error) func(string, string, syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = set(int(fd)) })
		return err
	}
}

func (p process) dial(ln net.Listener, cfg DialConfig) net.Conn {
	p.t.Helper()
	conn, err := p.Dial("tcp", ln.Addr().String(), cfg)
	return closing(p.t, conn, err)
}

func (p process) stack(transport Transport) *stack.Stack {
	s, err := p.Host.stack(transport)
	require.NoError(p.t, err)
	return s
}

// squat returns a plain TCP listener whose port p holds on a fast transport.
func (p process) squat(transport Transport) (net.Listener, *stack.Listener) {
	var err error
	for range 20 { // another test's process may hold the same shm name
		plain := listenPlain(p.t)
		var fast *stack.Listener
		if fast, err = p.stack(transport).Listen(addrPortOf(plain.Addr()), stack.ListenConfig{Preamble: listenerPreamble}); err == nil {
			return plain, closing(p.t, fast, nil)
		}
	}
	require.NoError(p.t, err)
	return nil, nil
}

// closedPort returns an address that refuses connections until a listener with
// SO_REUSEADDR takes it. The kernel gives it to nobody else meanwhile. It is below the
// ephemeral ports, one of which a dial or a door may hold on another transport.
func closedPort(t *testing.T) string {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	for err = syscall.EADDRINUSE; errors.Is(err, syscall.EADDRINUSE); {
		err = syscall.Bind(fd, &syscall.SockaddrInet4{Addr: netip.MustParseAddr(serverHost).As4(), Port: 10_000 + rand.N(20_000)})
	}
	require.NoError(t, err)
	require.NoError(t, syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1))
	return boundAddr(fd).String()
}

func listenPlain(t *testing.T) net.Listener {
	ln, err := net.Listen("tcp", anyLoopbackPort)
	return closing(t, ln, err)
}

func dialPlain(t *testing.T, ln net.Listener) net.Conn {
	conn, err := net.Dial("tcp", ln.Addr().String())
	return closing(t, conn, err)
}

// connect dials a listener whose program is in Accept.
func (p process) connect(ln net.Listener, cfg DialConfig) (client, server net.Conn) {
	p.t.Helper()
	accepted := background(p.t, ln.Accept)
	client = p.dial(ln, cfg)
	server, err := accepted()
	return client, closing(p.t, server, err)
}

func send(w io.Writer, b ...byte) error {
	_, err := w.Write(b)
	return err
}

func requireNext(t *testing.T, r io.Reader, want ...byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func setDeadline(t *testing.T, ln net.Listener, wait time.Duration) {
	timed, ok := ln.(interface{ SetDeadline(t time.Time) error })
	require.True(t, ok)
	require.NoError(t, timed.SetDeadline(time.Now().Add(wait)))
}

func accept(t *testing.T, ln net.Listener) net.Conn {
	t.Helper()
	setDeadline(t, ln, patience)
	conn, err := ln.Accept()
	return closing(t, conn, err)
}

// requireNothingQueued requires that the next connection accepted is a new one.
func requireNothingQueued(t *testing.T, ln net.Listener) {
	t.Helper()
	sentinel := dialPlain(t, ln)
	require.Equal(t, sentinel.LocalAddr().String(), accept(t, ln).RemoteAddr().String())
}

func sayAndCloseWrite(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	require.NoError(t, err)
	require.NoError(t, conn.(TCPMethods).CloseWrite())
}

func requireStream(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(patience)))
	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

// requireExactStreams requires that neither end sees a byte more or less.
func requireExactStreams(t *testing.T, client, server net.Conn) {
	t.Helper()
	sayAndCloseWrite(t, server, "from the server")
	sayAndCloseWrite(t, client, "from the client")
	requireStream(t, client, "from the server")
	requireStream(t, server, "from the client")
}

func requireReset(t *testing.T, conn interface {
	io.Reader
	deadliner
},
) {
	t.Helper()
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err := conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func requireReason(t *testing.T, conn net.Conn, oneOf ...Reason) {
	t.Helper()
	require.Equal(t, TCP, TransportOf(conn))
	why := FallbackOf(conn)
	require.NotNil(t, why)
	require.Contains(t, oneOf, why.Reason(), why.Error())
}

func requireTransport(t *testing.T, want Transport, conns ...net.Conn) {
	t.Helper()
	for _, conn := range conns {
		require.Equal(t, want, TransportOf(conn), "fallback: %v", FallbackOf(conn))
	}
}

// background runs call, and returns a function that waits for its results.
func background[T any](t *testing.T, call func() (T, error)) func() (T, error) {
	var (
		value T
		err   error
	)
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = call()
	}()
	return func() (T, error) {
		select {
		case <-done:
		case <-time.After(patience):
			require.FailNow(t, "still blocked")
		}
		return value, err
	}
}
