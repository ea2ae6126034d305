//go:build linux

package rnetgrpc_test

import (
	"context"
	"debug/elf"
	"debug/gosym"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/optiononly"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/rnetgrpc"
)

// gRPC calls RawConn.Control on every listener and connection. That must cost no path.

func dialPatiently(ctx context.Context, address string) (net.Conn, error) {
	return (&rnet.Dialer{NegotiationTimeout: testbed.Patience}).DialContext(ctx, "tcp", address)
}

func statsOf(conn net.Conn) rnet.ConnStats {
	stats, _ := rnet.StatsOf(conn)
	return stats
}

// A busyListener never accepts.
type busyListener struct {
	net.Listener
	syscall.Conn
	asked chan struct{}
	until context.Context
}

func (l busyListener) Accept() (net.Conn, error) {
	close(l.asked)
	<-l.until.Done()
	return nil, net.ErrClosed
}

// Only at a port that is not shared does a dial get its path before Accept.
func TestAPlainServerDoesNotShareItsPort(t *testing.T) {
	ln, server := listen(t, rnet.ListenConfig{}), grpc.NewServer()
	busy := busyListener{ln, ln.(syscall.Conn), make(chan struct{}), t.Context()}
	go func() { _ = server.Serve(busy) }()
	t.Cleanup(server.Stop)
	testbed.Await(t, busy.asked)

	conn, err := dialPatiently(t.Context(), ln.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	assert.Equal(t, rnet.SHM, rnet.TransportOf(conn))
}

// At a shared port the offer of a path comes only as the server accepts.
func TestAPathFromAServerThatAcceptsLate(t *testing.T) {
	for name, dialer := range map[string]grpc.DialOption{"rnetgrpc": patientDialer, "plain": grpc.WithContextDialer(dialPatiently)} {
		t.Run(name, func(t *testing.T) {
			ln := listen(t, rnet.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
				return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
			}})
			client, server := spyOn(insecure.NewCredentials()), spyOn(insecure.NewCredentials())
			conn := newClient(t, ln.Addr().String(), dialer,
				grpc.WithTransportCredentials(client), rnetgrpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Hour}))
			conn.Connect()
			near := testbed.Await(t, client.conns)
			require.Eventually(t, func() bool { return statsOf(near).TCPBytesSent > 0 }, testbed.Patience, time.Millisecond)

			newServer(t, ln, grpc.Creds(server))
			far, ctx := testbed.Await(t, server.conns), patient(t)
			large := &healthpb.HealthCheckRequest{Service: strings.Repeat("x", 1<<20)}
			for statsOf(near).Carrier != "shm" || statsOf(far).Carrier != "shm" {
				_, err := healthpb.NewHealthClient(conn).Check(ctx, large)
				require.Equal(t, codes.NotFound, status.Code(err), "no path yet, and then: %v", err)
			}
		})
	}
}

// Programs' credentials may set options on the connection that they are given.
func TestCredentialsReachTheSocket(t *testing.T) {
	client := spyOn(insecure.NewCredentials())
	check(t, healthpb.NewHealthClient(newClient(t, newServer(t, listen(t, rnet.ListenConfig{})), patientDialer, grpc.WithTransportCredentials(client))))
	assert.Implements(t, (*syscall.Conn)(nil), <-client.conns)
}

// A release of gRPC may rename them. Only a program built by rnet go has gRPC set the timeout.
func TestFunctionsForControlHaveTheirKnownNames(t *testing.T) {
	self, err := elf.Open("/proc/self/exe")
	require.NoError(t, err)
	defer self.Close()
	lines, err := self.Section(".gopclntab").Data()
	require.NoError(t, err)
	table, err := gosym.NewTable(nil, gosym.NewLineTable(lines, self.Section(".text").Addr))
	require.NoError(t, err)
	var known []string
	for _, f := range table.Funcs {
		if optiononly.Named(f.Name) {
			known = append(known, f.PackageName())
		}
	}
	assert.ElementsMatch(t, []string{
		"google.golang.org/grpc/internal/channelz", "google.golang.org/grpc/internal/syscall", "github.com/rsock-go/rnet/rnetgrpc",
	}, known)
}
