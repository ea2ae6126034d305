//go:build linux

package rnetgrpc_test

import (
	"context"
	"math"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/rnetgrpc"
)

// spy is credentials that tell which connection gRPC was given.
type spy struct {
	credentials.TransportCredentials
	conns chan net.Conn
}

func spyOn(creds credentials.TransportCredentials) spy { return spy{creds, make(chan net.Conn, 8)} }

func (s spy) Clone() credentials.TransportCredentials { return s }

func (s spy) ClientHandshake(ctx context.Context, name string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	s.conns <- conn
	return s.TransportCredentials.ClientHandshake(ctx, name, conn)
}

func (s spy) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	s.conns <- conn
	return s.TransportCredentials.ServerHandshake(conn)
}

// patientDialer does not settle for TCP when the machine stalls.
var patientDialer = rnetgrpc.WithDialer(&rnet.Dialer{NegotiationTimeout: testbed.Patience})

func listen(t *testing.T, config rnet.ListenConfig) net.Listener {
	ln, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return ln
}

func newServer(t *testing.T, ln net.Listener, options ...grpc.ServerOption) (target string) {
	server := rnetgrpc.NewServer(options...)
	healthpb.RegisterHealthServer(server, health.NewServer())
	served := testbed.Go(func() error { return server.Serve(ln) })
	t.Cleanup(func() {
		server.Stop()
		assert.NoError(t, <-served)
	})
	return ln.Addr().String()
}

func newClient(t *testing.T, target string, options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := rnetgrpc.NewClient(target, options...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return conn
}

func userTimeoutOf(t *testing.T, conn net.Conn) time.Duration {
	raw, err := conn.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	var ms int
	require.NoError(t, raw.Control(func(fd uintptr) { ms, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT) }))
	require.NoError(t, err)
	return time.Duration(ms) * time.Millisecond
}

// On plain TCP it is gRPC that sets the timeout, so that row is the oracle.
func TestUserTimeoutIsWhatGRPCSets(t *testing.T) {
	serverTLS, clientTLS := testbed.TLS()
	onlyTCP := rnetgrpc.WithDialer(&rnet.Dialer{Transports: []rnet.Transport{rnet.TCP}})
	for name, c := range map[string]struct {
		keepalive              bool
		interval, timeout      time.Duration
		wantClient, wantServer time.Duration
	}{
		"no keepalive":    {wantServer: 20 * time.Second},
		"default timeout": {true, 0, 0, 20 * time.Second, 20 * time.Second},
		"own timeout":     {true, time.Hour, 77 * time.Second, 77 * time.Second, 77 * time.Second},
		"never":           {true, math.MaxInt64, time.Minute, 0, 0},
	} {
		for carrier, on := range map[string]struct {
			dialer         grpc.DialOption
			client, server credentials.TransportCredentials
			transport      rnet.Transport
		}{
			"tcp":     {onlyTCP, insecure.NewCredentials(), insecure.NewCredentials(), rnet.TCP},
			"shm":     {patientDialer, insecure.NewCredentials(), insecure.NewCredentials(), rnet.SHM},
			"shm+tls": {patientDialer, credentials.NewTLS(clientTLS), credentials.NewTLS(serverTLS), rnet.SHM},
		} {
			t.Run(name+"/"+carrier, func(t *testing.T) {
				client, server := spyOn(on.client), spyOn(on.server)
				clientOptions := []grpc.DialOption{on.dialer, grpc.WithTransportCredentials(client)}
				serverOptions := []grpc.ServerOption{grpc.Creds(server)}
				if c.keepalive {
					clientOptions = append(clientOptions, rnetgrpc.WithKeepaliveParams(keepalive.ClientParameters{Time: c.interval, Timeout: c.timeout}))
					serverOptions = append(serverOptions, rnetgrpc.KeepaliveParams(keepalive.ServerParameters{Time: c.interval, Timeout: c.timeout}))
				}
				check(t, healthpb.NewHealthClient(newClient(t, newServer(t, listen(t, rnet.ListenConfig{}), serverOptions...), clientOptions...)))
				for conn, want := range map[net.Conn]time.Duration{<-client.conns: c.wantClient, <-server.conns: c.wantServer} {
					assert.Equal(t, on.transport, rnet.TransportOf(conn))
					assert.Equal(t, want, userTimeoutOf(t, conn))
				}
			})
		}
	}
}

// gRPC finds the method by an interface of its own, which no compiler checks here.
func TestGRPCWaitsInReadOnReady(t *testing.T) {
	check(t, healthpb.NewHealthClient(newClient(t, newServer(t, listen(t, rnet.ListenConfig{})), patientDialer, plaintext)))
	stacks := make([]byte, 1<<20)
	require.Eventually(t, func() bool {
		return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "(*readyConn).ReadOnReady") >= 2
	}, testbed.Patience, time.Millisecond, "not at both ends")
}

// windowsOf reads the windows that an end announces as it opens.
func windowsOf(t *testing.T, conn net.Conn) (stream, connection uint32) {
	for frames := http2.NewFramer(nil, conn); connection == 0; {
		frame, err := frames.ReadFrame()
		require.NoError(t, err)
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			stream, _ = frame.Value(http2.SettingInitialWindowSize)
		case *http2.WindowUpdateFrame:
			connection = frame.Increment + math.MaxUint16
		}
	}
	return stream, connection
}

func TestWindowsAreLargeUnlessOverridden(t *testing.T) {
	for want, c := range map[uint32]struct {
		client grpc.DialOption
		server grpc.ServerOption
	}{
		4 << 20: {grpc.EmptyDialOption{}, grpc.EmptyServerOption{}},
		1 << 20: {grpc.WithStaticStreamWindowSize(1 << 20), grpc.StaticStreamWindowSize(1 << 20)},
	} {
		network := testbed.KernelTCP(t)
		served, mute := network.Listener(t), network.Listener(t)
		newServer(t, served, c.server)
		newClient(t, mute.Addr().String(), plaintext, c.client).Connect()
		fromClient := testbed.Accept(t, mute)
		_, err := fromClient.Read(make([]byte, len(http2.ClientPreface)))
		require.NoError(t, err)
		for _, conn := range []net.Conn{fromClient, network.Connect(t, served)} {
			require.NoError(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
			stream, connection := windowsOf(t, conn)
			assert.Equal(t, want, stream)
			assert.EqualValues(t, 16<<20, connection)
		}
	}
}

func TestCallsRunOnWorkers(t *testing.T) {
	onWorker := make(chan bool, 1)
	note := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		stack := make([]byte, 1<<16)
		onWorker <- strings.Contains(string(stack[:runtime.Stack(stack, false)]), "serverWorker")
		return handler(ctx, request)
	}
	check(t, healthpb.NewHealthClient(newClient(t, newServer(t, listen(t, rnet.ListenConfig{}), grpc.UnaryInterceptor(note)), plaintext)))
	assert.True(t, <-onWorker)
}

func TestContextDialer(t *testing.T) {
	t.Run("of another network", func(t *testing.T) {
		network, client := testbed.Named(t, "shm"), spyOn(insecure.NewCredentials())
		check(t, healthpb.NewHealthClient(newClient(t, newServer(t, network.Listener(t)), grpc.WithTransportCredentials(client),
			rnetgrpc.WithContextDialer(network.Dial), rnetgrpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Hour}))))
		assert.Equal(t, rnet.SHM, rnet.TransportOf(<-client.conns))
	})
	t.Run("nil", func(t *testing.T) {
		client := spyOn(insecure.NewCredentials())
		check(t, healthpb.NewHealthClient(newClient(t, newServer(t, listen(t, rnet.ListenConfig{})),
			grpc.WithTransportCredentials(client), rnetgrpc.WithContextDialer(nil), grpc.WithNoProxy())))
		assert.IsType(t, new(net.TCPConn), <-client.conns)
	})
}
