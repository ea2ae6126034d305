package rnet_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http/httptrace"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

// onEachNetwork runs body on a host that has shm and a simulated adapter.
func onEachNetwork(t *testing.T, body func(t *testing.T, ctx context.Context, network string)) {
	skipOnRealDevice(t)
	for _, network := range []string{"tcp", "shm", "rdma"} {
		t.Run(network, func(t *testing.T) {
			provider, err := shm.New(shm.Config{})
			require.NoError(t, err)
			adapter := ibvtest.NewFabric(t, ibvtest.Config{}).Host(netip.MustParseAddr("192.0.2.1"))
			t.Cleanup(testhost.Use(provider, adapter, rsock.StackConfig{MemoryLimit: 256 << 20}))
			body(t, t.Context(), network)
		})
	}
}

// twins returns a listener of network, and a port of package net's to compare it with.
func twins(ctx context.Context, t *testing.T, network, host string) (ours net.Listener, ourPort, plainPort string) {
	plain, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	closing(t, plain, err)
	ours, err = new(rnet.ListenConfig).Listen(ctx, network, net.JoinHostPort(host, "0"))
	closing(t, ours, err)
	return ours, fmt.Sprint(ours.Addr().(*net.TCPAddr).Port), fmt.Sprint(plain.Addr().(*net.TCPAddr).Port)
}

// closedPort returns an address that nobody else will listen on.
func closedPort(t *testing.T) string {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	require.NoError(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 82, 78, 9}}))
	bound, err := syscall.Getsockname(fd)
	require.NoError(t, err)
	return fmt.Sprint("127.82.78.9:", bound.(*syscall.SockaddrInet4).Port)
}

func TestOddAddressesFareAsInNet(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, ctx context.Context, network string) {
		_, ourPort, plainPort := twins(ctx, t, network, "")
		outcome := func(conn net.Conn, err error, port string) string {
			if err != nil {
				return strings.NewReplacer(":"+port+":", ":P:", "dial "+network, "dial tcp").Replace(err.Error())
			}
			defer func() { _ = conn.Close() }()
			return "to " + conn.RemoteAddr().(*net.TCPAddr).IP.String()
		}
		second := net.IPv4(127, 0, 0, 2)
		for _, host := range []string{"127.0.0.1", "::ffff:127.0.0.1", "::ffff:127.0.0.1%lo", "", "0.0.0.0"} {
			for _, local := range []net.Addr{
				nil, (*net.TCPAddr)(nil), (*net.UDPAddr)(nil), &net.TCPAddr{}, &net.TCPAddr{Port: -1}, &net.TCPAddr{Port: 65536},
				&net.TCPAddr{IP: second}, &net.TCPAddr{IP: second, Port: 1 << 20}, &net.TCPAddr{IP: second, Zone: "lo"},
				&net.TCPAddr{IP: net.IP{1, 2, 3}}, &net.TCPAddr{IP: net.IP{1, 2, 3, 4, 5}},
			} {
				conn, err := (&net.Dialer{LocalAddr: local}).Dial("tcp", net.JoinHostPort(host, plainPort))
				want := outcome(conn, err, plainPort)
				conn, err = (&rnet.Dialer{LocalAddr: local, NegotiationTimeout: patience}).DialContext(ctx, network, net.JoinHostPort(host, ourPort))
				if err == nil {
					assert.NotEqual(t, rnet.TCP, rnet.TransportOf(conn), "%q from %v: %v", host, local, rnet.FallbackReason(conn))
				}
				assert.Equal(t, want, outcome(conn, err, ourPort), "%q from %v", host, local)
			}
		}

		ln, _, _ := twins(ctx, t, network, "::ffff:127.0.0.1%lo")
		assert.Equal(t, "127.0.0.1", ln.Addr().(*net.TCPAddr).IP.String())
	})
}

//nolint:staticcheck // the nil context is the subject
func TestNilContextFaresAsInNet(t *testing.T) {
	skipOnRealDevice(t)
	for _, network := range []string{"tcp", "shm"} {
		ln, err := new(rnet.ListenConfig).Listen(nil, network, "127.0.0.1:0")
		closing(t, ln, err)
		assert.PanicsWithValue(t, "nil context", func() { _, _ = new(net.Dialer).DialContext(nil, "tcp", ln.Addr().String()) })
		assert.PanicsWithValue(t, "nil context", func() { _, _ = rnet.DialContext(nil, network, ln.Addr().String()) })
	}
}

func TestTypedNilsAreStrangers(t *testing.T) {
	for _, conn := range []net.Conn{
		nil, (*tls.Conn)(nil), (*net.TCPConn)(nil), (*rsock.Conn)(nil), (*rnet.LendingConn)(nil), (*wrapper)(nil),
	} {
		for _, conn := range []net.Conn{conn, &wrapper{conn}} {
			assert.Equal(t, rnet.TCP, rnet.TransportOf(conn))
			assert.NoError(t, rnet.FallbackReason(conn))
			_, ok := rnet.StatsOf(conn)
			assert.False(t, ok)
		}
		_, err := rnet.WriteBuffers(conn, [][]byte{{1}})
		assert.Equal(t, syscall.EINVAL, err)
	}
}

//nolint:errorlint // callers unwrap by hand
func TestOrdinaryFailuresUnwrapAsOnTCP(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, ctx context.Context, network string) {
		requireErrno := func(err error, call string, errno syscall.Errno) {
			t.Helper()
			require.IsType(t, (*net.OpError)(nil), err)
			require.Equal(t, &os.SyscallError{Syscall: call, Err: errno}, err.(*net.OpError).Err)
		}
		_, err := rnet.DialContext(ctx, network, closedPort(t))
		requireErrno(err, "connect", syscall.ECONNREFUSED)

		ln, _, _ := twins(ctx, t, network, "127.0.0.1")
		_, err = new(rnet.ListenConfig).Listen(ctx, network, ln.Addr().String())
		requireErrno(err, "bind", syscall.EADDRINUSE)

		foreign := &net.TCPAddr{IP: net.IPv4(203, 0, 113, 77)}
		_, err = new(rnet.ListenConfig).Listen(ctx, network, foreign.String())
		requireErrno(err, "bind", syscall.EADDRNOTAVAIL)
		_, err = (&rnet.Dialer{LocalAddr: foreign}).DialContext(ctx, network, ln.Addr().String())
		requireErrno(err, "bind", syscall.EADDRNOTAVAIL)
	})
}

func TestHTTPTraceSeesDialsAsInNet(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, ctx context.Context, network string) {
		_, ourPort, plainPort := twins(ctx, t, network, "")
		closed := closedPort(t)
		resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", closed)
		}}
		type dial func(ctx context.Context, network, address string) (net.Conn, error)
		trace := func(dial dial, network, address, port string) []string {
			var (
				mu     sync.Mutex
				events []string
			)
			note := func(event ...any) {
				mu.Lock()
				defer mu.Unlock()
				events = append(events, strings.NewReplacer(":"+port, ":P", network+" ", "N ").Replace(fmt.Sprintln(event...)))
			}
			conn, err := dial(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
				DNSStart:     func(info httptrace.DNSStartInfo) { note("DNSStart", info.Host) },
				DNSDone:      func(info httptrace.DNSDoneInfo) { note("DNSDone", info.Addrs, info.Err != nil) },
				ConnectStart: func(network, addr string) { note("ConnectStart", network, addr) },
				ConnectDone:  func(network, addr string, err error) { note("ConnectDone", network, addr, err) },
			}), network, strings.Replace(address, "PORT", port, 1))
			if !errors.As(err, new(*net.OpError)) {
				closing(t, conn, err)
			}
			mu.Lock()
			defer mu.Unlock()
			return slices.Clone(events)
		}
		plain, ours := net.Dialer{Resolver: resolver, FallbackDelay: -1}, rnet.Dialer{Resolver: resolver, FallbackDelay: -1}
		for _, address := range []string{"127.0.0.1:PORT", ":PORT", "localhost:PORT", closed, "nowhere.test.:PORT"} {
			if network == "rdma" && address == "localhost:PORT" {
				continue // which may be ::1, and the adapter has only IPv4
			}
			want := trace(plain.DialContext, "tcp", address, plainPort)
			require.NotEmpty(t, want)
			assert.Equal(t, want, trace(ours.DialContext, network, address, ourPort), address)
		}
	})
}
