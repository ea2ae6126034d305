package rnet_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

type wrapper struct{ net.Conn }

func (w *wrapper) NetConn() net.Conn { return w.Conn }

func TestTransportOfLooksThroughWrappers(t *testing.T) {
	skipOnRealDevice(t)
	ln := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")
	for _, want := range []rnet.Transport{rnet.SHM, rnet.TCP} {
		client, server := connect(t, rnet.Dialer{Transports: []rnet.Transport{want}}, "tcp", ln.Addr().String(), ln)
		for _, conn := range []net.Conn{client, server, tls.Client(client, nil), &wrapper{tls.Server(server, nil)}} {
			requireTransport(t, want, conn)
			assert.Equal(t, want == rnet.TCP, rnet.FallbackReason(conn) != nil)
		}
	}

	loop := new(wrapper)
	loop.Conn = loop
	requireTransport(t, rnet.TCP, nil, loop, new(wrapper))
	assert.Equal(t, "tcp shm rdma Transport(7)", fmt.Sprint(rnet.TCP, rnet.SHM, rnet.RDMA, rnet.Transport(7)))
}

func TestEnvironmentRestrictsTransports(t *testing.T) {
	skipOnRealDevice(t)
	ln := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")
	t.Setenv("RNET_TRANSPORTS", " TCP ")
	client, _ := connect(t, rnet.Dialer{}, "tcp", ln.Addr().String(), ln)
	require.EqualError(t, rnet.FallbackReason(client), "shm: excluded by RNET_TRANSPORTS; rdma: excluded by RNET_TRANSPORTS")
	restricted := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")

	t.Setenv("RNET_TRANSPORTS", "shm,tcp")
	client, _ = connect(t, rnet.Dialer{}, "tcp", ln.Addr().String(), ln)
	requireTransport(t, rnet.SHM, client)
	client, server := connect(t, rnet.Dialer{}, "tcp", restricted.Addr().String(), restricted)
	assert.ErrorIs(t, rnet.FallbackReason(client), syscall.ECONNREFUSED)
	assert.ErrorContains(t, rnet.FallbackReason(server), "excluded by RNET_TRANSPORTS")
}

func TestAddressForms(t *testing.T) {
	skipOnRealDevice(t)
	type form struct{ network, listen, dial string }
	forms := []form{
		{"tcp", "", ""}, {"tcp", "", "127.0.0.2"}, {"tcp", "0.0.0.0", "localhost"},
		{"tcp4", "", "0.0.0.0"}, {"tcp", "localhost", "localhost"}, {"tcp", "127.0.0.1", "::ffff:127.0.0.1"},
		{"shm", "", ""}, {"shm", "localhost", "127.0.0.1"},
	}
	if probe, err := net.Listen("tcp6", "[::1]:0"); err == nil {
		require.NoError(t, probe.Close())
		forms = append(forms, form{"tcp", "", "::1"}, form{"tcp6", "", ""}, form{"tcp", "::1", "::"}, form{"shm", "", "::1"})
	}
	for _, f := range forms {
		t.Run(fmt.Sprint(f), func(t *testing.T) {
			ln := listen(t, rnet.ListenConfig{}, f.network, net.JoinHostPort(f.listen, "0"))
			port := fmt.Sprint(ln.Addr().(*net.TCPAddr).Port)
			client, server := connect(t, rnet.Dialer{}, f.network, net.JoinHostPort(f.dial, port), ln)
			requireTransport(t, rnet.SHM, client, server)
			assert.Equal(t, client.LocalAddr().(*net.TCPAddr).String(), server.RemoteAddr().String())
			assert.Equal(t, client.RemoteAddr().(*net.TCPAddr).String(), server.LocalAddr().String())
		})
	}
}

func TestRealAdapter(t *testing.T) {
	hosts := os.Getenv("RNET_TEST_RDMA")
	if hosts == "" {
		t.Skip("RNET_TEST_RDMA is not set")
	}
	noSHM := rnet.Dialer{Transports: []rnet.Transport{rnet.RDMA, rnet.TCP}}
	for host := range strings.SplitSeq(hosts, ",") {
		anyPort := net.JoinHostPort(host, "0")
		for _, network := range []string{"rdma", "tcp"} {
			for _, bind := range []string{anyPort, ":0"} {
				t.Run(network+" to "+host+" on "+bind, func(t *testing.T) {
					ln := listen(t, rnet.ListenConfig{}, network, bind)
					address := net.JoinHostPort(host, fmt.Sprint(ln.Addr().(*net.TCPAddr).Port))
					client, server := connect(t, noSHM, network, address, ln)
					requireTransport(t, rnet.RDMA, client, server)
					assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
				})
			}
		}
		t.Run("plain server on "+host, func(t *testing.T) {
			ln, err := net.Listen("tcp", anyPort)
			closing(t, ln, err)
			client, _ := connect(t, noSHM, "tcp", ln.Addr().String(), ln)
			assert.ErrorIs(t, rnet.FallbackReason(client), syscall.ECONNREFUSED)
		})
		t.Run("another holder of the RDMA port on "+host, func(t *testing.T) {
			ln := shadowedListener(t, anyPort)
			client, _ := connect(t, noSHM, "tcp", ln.Addr().String(), ln)
			requireTransport(t, rnet.TCP, client)
		})
	}
}

// shadowedListener returns a plain listener whose RDMA port another one holds.
func shadowedListener(t *testing.T, anyPort string) net.Listener {
	// The kernel's pick may be the RDMA source port of an earlier connection.
	for attempt := 1; ; attempt++ {
		plain, err := net.Listen("tcp", anyPort)
		closing(t, plain, err)
		holder, err := rnet.Listen("rdma", plain.Addr().String())
		if !errors.Is(err, syscall.EADDRINUSE) || attempt == 3 {
			closing(t, holder, err)
			return plain
		}
	}
}

// BenchmarkDial measures Dial, Accept and Close on loopback.
func BenchmarkDial(b *testing.B) {
	for _, c := range []struct {
		name   string
		dial   func(network, address string) (net.Conn, error)
		listen func(network, address string) (net.Listener, error)
	}{
		{"net-to-net", net.Dial, net.Listen},
		{"rnet-to-net", rnet.Dial, net.Listen},
		{"net-to-rnet", net.Dial, rnet.Listen},
		{"rnet-to-rnet", rnet.Dial, rnet.Listen},
	} {
		b.Run(c.name, func(b *testing.B) {
			ln, err := c.listen("tcp", "127.0.0.1:0")
			require.NoError(b, err)
			defer func() { _ = ln.Close() }()
			for b.Loop() {
				client, err := c.dial("tcp", ln.Addr().String())
				require.NoError(b, err)
				server, err := ln.Accept()
				require.NoError(b, err)
				_ = server.(rnet.Conn).SetLinger(0)
				_, _ = server.Close(), client.Close()
			}
		})
	}
}

func TestFallbackReasonIsShortEnoughForALogLine(t *testing.T) {
	skipOnRealDevice(t)
	plain, err := net.Listen("tcp", "127.82.78.7:0")
	closing(t, plain, err)
	client, _ := connect(t, rnet.Dialer{}, "tcp", plain.Addr().String(), plain)
	text := rnet.FallbackReason(client).Error()
	assert.Less(t, len(text), 240, text)
}
