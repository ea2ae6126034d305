//go:build linux

package rnetgrpc_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/rnetgrpc"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

var (
	plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())
	// onlySHM rules out what a busy machine may cause: a fallback to TCP, and a
	// second connection from the other address family.
	onlySHM = rnetgrpc.WithDialer(&rnet.Dialer{
		Transports: []rnet.Transport{rnet.SHM}, NegotiationTimeout: testbed.Patience, FallbackDelay: testbed.Patience,
	})
)

// server is a health service that tells what it accepted.
type server struct {
	net.Listener
	grpc     *grpc.Server
	health   *health.Server
	accepted chan *tappedConn
}

func (s *server) Accept() (net.Conn, error) {
	conn, err := s.Listener.Accept()
	if err != nil {
		return nil, err
	}
	tapped := &tappedConn{Conn: conn, pingAnswered: make(chan struct{}, 1)}
	select {
	case s.accepted <- tapped:
	default:
	}
	return tapped, nil
}

// tappedConn notices answers to keepalive pings, and can drop what is written.
type tappedConn struct {
	net.Conn
	pingAnswered chan struct{}
	muted        atomic.Bool
}

// keepaliveAnswer is an HTTP/2 PING frame with the ACK flag and zeros for data.
var keepaliveAnswer = append([]byte{0, 0, 8, 6, 1}, make([]byte, 12)...)

func (c *tappedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if bytes.Contains(p[:n], keepaliveAnswer) && len(c.pingAnswered) == 0 {
		c.pingAnswered <- struct{}{}
	}
	return n, err
}

func (c *tappedConn) Write(p []byte) (int, error) {
	if c.muted.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (s *server) nextTransport(t *testing.T) rnet.Transport {
	return rnet.TransportOf(testbed.Await(t, s.accepted).Conn)
}

func serveOn(t *testing.T, ln net.Listener, options ...grpc.ServerOption) *server {
	s := &server{ln, grpc.NewServer(options...), health.NewServer(), make(chan *tappedConn, 8)}
	healthpb.RegisterHealthServer(s.grpc, s.health)
	served := testbed.Go(func() error { return s.grpc.Serve(s) })
	t.Cleanup(func() {
		s.grpc.Stop()
		assert.NoError(t, <-served)
	})
	return s
}

func serve(t *testing.T, options ...grpc.ServerOption) *server {
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return serveOn(t, ln, options...)
}

func dial(t *testing.T, target string, options ...grpc.DialOption) healthpb.HealthClient {
	conn, err := grpc.NewClient(target, append(options, grpc.WithDisableServiceConfig(), grpc.WithNoProxy())...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return healthpb.NewHealthClient(conn)
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	t.Cleanup(cancel)
	return ctx
}

func check(t *testing.T, client healthpb.HealthClient) {
	t.Helper()
	response, err := client.Check(patient(t), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	require.Equal(t, healthpb.HealthCheckResponse_SERVING, response.GetStatus())
}

// watch returns a stream whose handler is known to run.
func watch(ctx context.Context, t *testing.T, client healthpb.HealthClient) healthpb.Health_WatchClient {
	stream, err := client.Watch(ctx, &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	_, err = stream.Recv()
	require.NoError(t, err)
	return stream
}

func TestTransportFollowsTheOption(t *testing.T) {
	onlyTCP := rnetgrpc.WithDialer(&rnet.Dialer{Transports: []rnet.Transport{rnet.TCP}})
	for name, c := range map[string]struct {
		option grpc.DialOption
		want   rnet.Transport
	}{
		"only shm": {onlySHM, rnet.SHM},
		"only tcp": {onlyTCP, rnet.TCP},
		"none":     {grpc.EmptyDialOption{}, rnet.TCP},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t)
			check(t, dial(t, s.Addr().String(), plaintext, c.option))
			assert.Equal(t, c.want, s.nextTransport(t))
		})
	}
}

func TestDialOptionPrefersSHM(t *testing.T) {
	// A dial may rightly settle for TCP when the machine stalls, though not each time.
	for range 3 {
		s := serve(t)
		check(t, dial(t, s.Addr().String(), plaintext, rnetgrpc.DialOption()))
		if s.nextTransport(t) == rnet.SHM {
			return
		}
	}
	t.Fatal("every connection stayed on TCP")
}

func TestServersWithoutRnet(t *testing.T) {
	t.Chdir(t.TempDir())
	abstract := "rnetgrpc-" + rand.Text()
	for name, c := range map[string]struct{ network, address, target string }{
		"tcp":           {"tcp", "127.0.0.1:0", ""},
		"unix relative": {"unix", "relative", "unix:relative"},
		"unix absolute": {"unix", "absolute", "unix:///proc/self/cwd/absolute"},
		"unix abstract": {"unix", "@" + abstract, "unix-abstract:" + abstract},
	} {
		t.Run(name, func(t *testing.T) {
			ln, err := net.Listen(c.network, c.address)
			require.NoError(t, err)
			serveOn(t, ln)
			check(t, dial(t, cmp.Or(c.target, ln.Addr().String()), plaintext, rnetgrpc.DialOption()))
		})
	}
}

func TestTLS(t *testing.T) {
	serverConfig, clientConfig := testbed.TLS()
	s := serve(t, grpc.Creds(credentials.NewTLS(serverConfig)))
	check(t, dial(t, s.Addr().String(), onlySHM, grpc.WithTransportCredentials(credentials.NewTLS(clientConfig))))
	assert.Equal(t, rnet.SHM, s.nextTransport(t))

	distrustful := credentials.NewTLS(&tls.Config{RootCAs: x509.NewCertPool()})
	_, err := dial(t, s.Addr().String(), onlySHM, grpc.WithTransportCredentials(distrustful)).
		Check(patient(t), &healthpb.HealthCheckRequest{})
	require.ErrorContains(t, err, "unknown authority")
}

func TestKeepalivePingsAreAnswered(t *testing.T) {
	t.Parallel()
	s := serve(t, grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Second, Timeout: testbed.Patience}))
	client := dial(t, s.Addr().String(), plaintext, onlySHM,
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Hour, Timeout: testbed.Patience}))
	check(t, client)
	testbed.Await(t, testbed.Await(t, s.accepted).pingAnswered)
	check(t, client)
	assert.Empty(t, s.accepted, "the client had to connect again")
}

func TestKeepaliveEndsASilentConnection(t *testing.T) {
	t.Parallel()
	s := serve(t, grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Second, Timeout: time.Second}))
	stream, err := dial(t, s.Addr().String(), plaintext, onlySHM).Watch(patient(t), &healthpb.HealthCheckRequest{})
	testbed.Await(t, s.accepted).muted.Store(true)
	for err == nil {
		_, err = stream.Recv()
	}
	assert.Equal(t, codes.Unavailable, status.Code(err), "got %v", err)
}

func TestNameResolution(t *testing.T) {
	// The first name is resolved by gRPC and the second by rnet. Both families
	// are served, so that whichever comes first is this server.
	for _, scheme := range []string{"dns", "passthrough"} {
		t.Run(scheme, func(t *testing.T) {
			ln, err := rnet.Listen("tcp", ":0")
			require.NoError(t, err)
			s := serveOn(t, ln)
			check(t, dial(t, fmt.Sprintf("%s:///localhost:%d", scheme, s.Addr().(*net.TCPAddr).Port), plaintext, onlySHM))
			assert.Equal(t, rnet.SHM, s.nextTransport(t))
		})
	}
	t.Run("several servers", func(t *testing.T) {
		first, second := serve(t), serve(t)
		names := manual.NewBuilderWithScheme("fleet")
		names.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: first.Addr().String()}, {Addr: second.Addr().String()}}})
		check(t, dial(t, "fleet:///health", plaintext, onlySHM, grpc.WithResolvers(names),
			grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`)))
		assert.Equal(t, rnet.SHM, first.nextTransport(t))
		assert.Equal(t, rnet.SHM, second.nextTransport(t))
	})
}

func TestGracefulStopWaitsForCalls(t *testing.T) {
	s := serve(t)
	conn, err := grpc.NewClient(s.Addr().String(), plaintext, onlySHM)
	require.NoError(t, err)
	defer conn.Close()
	ctx, endCall := context.WithCancel(patient(t))
	defer endCall()
	stream := watch(ctx, t, healthpb.NewHealthClient(conn))

	stopped := testbed.Go(func() error { s.grpc.GracefulStop(); return nil })
	require.True(t, conn.WaitForStateChange(ctx, connectivity.Ready), "the client was not told")
	s.health.Shutdown()
	response, err := stream.Recv()
	require.NoError(t, err)
	assert.Equal(t, healthpb.HealthCheckResponse_NOT_SERVING, response.GetStatus())
	assert.Empty(t, stopped)

	endCall()
	require.NoError(t, testbed.Await(t, stopped))
}
