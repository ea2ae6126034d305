package negotiate

import (
	"crypto/tls"
	"errors"
	"net"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func (p process) adopt(ln net.Listener, cfg ListenConfig) net.Listener {
	p.t.Helper()
	cfg.Host = p.Host
	adopted, err := Adopt(ln, cfg)
	return closing(p.t, adopted, err)
}

func listenPlainWith(t *testing.T, lc net.ListenConfig, network, address string) net.Listener {
	ln, err := lc.Listen(t.Context(), network, address)
	return closing(t, ln, err)
}

// awaitTransport is for connections whose path may join after the dial.
func awaitTransport(t *testing.T, want Transport, conns ...net.Conn) {
	t.Helper()
	for _, conn := range conns {
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			assert.Equal(t, want, TransportOf(conn), "fallback: %v", FallbackOf(conn))
		}, patience, time.Millisecond)
	}
}

func TestAdoptedListenerGivesPaths(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		for _, multipath := range []bool{false, true} {
			var lc net.ListenConfig
			lc.SetMultipathTCP(multipath)
			plain := listenPlainWith(t, lc, "tcp", anyLoopbackPort)
			setDeadline(t, plain, -time.Second)
			queued := dialPlain(t, plain)
			ln := spawn().adopt(plain, ListenConfig{})
			requireExactStreams(t, queued, accept(t, ln))

			client, server := spawn().connect(ln, patient)
			awaitTransport(t, transport, client, server)
			requireExactStreams(t, client, server)
			require.NoError(t, ln.Close())
			require.ErrorIs(t, plain.Close(), net.ErrClosed)
		}
	})
}

func TestAdoptOfWhatIsNoOpenTCPListener(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	direct, err := p.Listen("shm", anyLoopbackPort, ListenConfig{})
	for _, ln := range []net.Listener{
		listenPlainWith(t, net.ListenConfig{}, "unix", filepath.Join(t.TempDir(), "s")), closing(t, direct, err),
		p.listen(ListenConfig{}), p.listen(ListenConfig{Options: Options{Transports: []Transport{TCP}}}),
	} {
		assert.Same(t, ln, p.adopt(ln, ListenConfig{}))
	}

	closed, open := listenPlain(t), listenPlain(t)
	closedOfOurs := p.listen(ListenConfig{})
	require.NoError(t, errors.Join(closed.Close(), closedOfOurs.Close()))
	for ln, want := range map[net.Listener]string{
		nil: "invalid argument", (*net.TCPListener)(nil): "invalid argument", new(net.TCPListener): "invalid argument",
		closed: net.ErrClosed.Error(), closedOfOurs: net.ErrClosed.Error(),
		tls.NewListener(open, nil): "adopt the *net.TCPListener",
	} {
		adopted, err := Adopt(ln, ListenConfig{Options: Options{Host: p.Host}})
		assert.Nil(t, adopted)
		assert.IsType(t, new(net.OpError), err)
		assert.ErrorContains(t, err, want)
	}
	for _, cfg := range []ListenConfig{{Backlog: -1}, {Options: Options{Transports: []Transport{RDMA}}}} {
		cfg.Host = p.Host
		_, err = Adopt(open, cfg)
		require.Error(t, err)
		requireNothingQueued(t, open)
	}
}

func TestAdoptedSocketThatSteersStaysOnTCP(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	lc := net.ListenConfig{Control: setOption(unix.IPPROTO_IP, unix.IP_TTL, 7)}
	lc.SetMultipathTCP(false)
	client, server := p.connect(p.adopt(listenPlainWith(t, lc, "tcp", anyLoopbackPort), ListenConfig{}), patient)
	requireReason(t, server, ReasonRestricted)
	assert.ErrorContains(t, FallbackOf(server), "IP_TTL")
	requireExactStreams(t, client, server)
}

func TestAdoptSetsKeepAlive(t *testing.T) {
	for _, host := range []HostConfig{{}, {SHM: newSHM(t)}} {
		for keepAlive, want := range map[time.Duration][2]int{0: {1, 44}, 33 * time.Second: {1, 33}, -1: {0, 44}} {
			plain := listenPlainWith(t, net.ListenConfig{KeepAlive: 44 * time.Second}, "tcp", anyLoopbackPort)
			ln := newProcess(t, host).adopt(plain, ListenConfig{Net: net.ListenConfig{KeepAlive: keepAlive}})
			dialPlain(t, ln)
			var got [2]int
			control(accept(t, ln).(syscall.Conn), func(fd int) {
				got[0], _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE)
				got[1], _ = unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)
			})
			assert.Equal(t, want, got)
		}
	}
}

func TestListenersGiveOutTheirSocket(t *testing.T) {
	for _, host := range []HostConfig{{}, {SHM: newSHM(t)}} {
		ln := newProcess(t, host).listen(ListenConfig{}).(SocketListener)
		var bound string
		control(ln, func(fd int) { bound = boundAddr(fd).String() })
		assert.Equal(t, ln.Addr().String(), bound)

		file, err := ln.File()
		heir, err := net.FileListener(closing(t, file, err))
		closing(t, heir, err)
		require.NoError(t, ln.Close())
		requireNothingQueued(t, heir)
		_, err = ln.File()
		assert.ErrorIs(t, err, net.ErrClosed)
	}
}
