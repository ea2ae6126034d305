package integration

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// echoService returns every payload, and tells how each stream ended.
type echoService struct {
	testpb.UnimplementedTestServiceServer
	streamEnded chan error
}

func (echoService) UnaryCall(_ context.Context, request *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: request.GetPayload()}, nil
}

func (s echoService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			s.streamEnded <- err
			return err
		}
	}
}

func serveEcho(t *testing.T, ln net.Listener) (server *grpc.Server, streamEnded <-chan error) {
	service := echoService{streamEnded: make(chan error, 16)}
	server = grpc.NewServer()
	testpb.RegisterTestServiceServer(server, service)
	served := testbed.Go(func() error { return server.Serve(ln) })
	t.Cleanup(func() {
		server.Stop()
		assert.NoError(t, <-served)
	})
	return server, service.streamEnded
}

func dialEcho(t *testing.T, n *testbed.Network, ln net.Listener) testpb.TestServiceClient {
	conn, err := grpc.NewClient("passthrough:///"+ln.Addr().String(),
		grpc.WithContextDialer(n.Dial),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second},
			MinConnectTimeout: testbed.Patience,
		}))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return testpb.NewTestServiceClient(conn)
}

func callEcho(ctx context.Context, client testpb.TestServiceClient, body []byte, options ...grpc.CallOption) error {
	response, err := client.UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: body}}, options...)
	if err != nil {
		return err
	}
	return same(body, response.GetPayload().GetBody())
}

// openStream returns a stream whose handler is known to run.
func openStream(ctx context.Context, t *testing.T, client testpb.TestServiceClient) testpb.TestService_FullDuplexCallClient {
	stream, err := client.FullDuplexCall(ctx)
	require.NoError(t, err)
	require.NoError(t, stream.Send(&testpb.StreamingOutputCallRequest{}))
	_, err = stream.Recv()
	require.NoError(t, err)
	return stream
}

func TestGRPCUnary(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		ln := n.Listener(t)
		serveEcho(t, ln)
		client := dialEcho(t, n, ln)
		testbed.All(t, 8, func(caller int) error {
			for size := 1; size < n.Scale(2<<20); size = size*3 + caller {
				if err := callEcho(t.Context(), client, testbed.Bytes(uint64(caller), size)); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func TestGRPCStreaming(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		ln := n.Listener(t)
		serveEcho(t, ln)
		stream := openStream(t.Context(), t, dialEcho(t, n, ln))
		messages := slices.Collect(slices.Chunk(testbed.Bytes(1, n.Scale(8<<20)), 9973))
		sent := testbed.Go(func() error {
			for _, body := range messages {
				if err := stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: body}}); err != nil {
					return err
				}
			}
			return stream.CloseSend()
		})
		for _, body := range messages {
			response, err := stream.Recv()
			require.NoError(t, err)
			require.NoError(t, same(body, response.GetPayload().GetBody()))
		}
		require.NoError(t, testbed.Await(t, sent))
		_, err := stream.Recv()
		require.ErrorIs(t, err, io.EOF)
	})
}

func TestGRPCCancellation(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		ln := n.Listener(t)
		_, streamEnded := serveEcho(t, ln)
		client := dialEcho(t, n, ln)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		stream := openStream(ctx, t, client)

		cancel()
		_, err := stream.Recv()
		assert.Equal(t, codes.Canceled, status.Code(err), "on the client: %v", err)
		err = testbed.Await(t, streamEnded)
		assert.Equal(t, codes.Canceled, status.Code(err), "on the server: %v", err)
		require.NoError(t, callEcho(t.Context(), client, []byte("the connection lives on")))
	})
}

func TestGRPCReconnectsAfterRestart(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		// Another process may take a loopback port in between, though not each time.
		for attempt := 1; ; attempt++ {
			ln := n.Listener(t)
			server, _ := serveEcho(t, ln)
			client := dialEcho(t, n, ln)
			stream := openStream(t.Context(), t, client)

			server.Stop()
			_, err := stream.Recv()
			// A handler that Stop cancelled may get its status out first.
			require.Contains(t, []codes.Code{codes.Unavailable, codes.Canceled}, status.Code(err), "got %v", err)

			ln, err = n.Listen(ln.Addr().String())
			if errors.Is(err, syscall.EADDRINUSE) && n.Host.IsLoopback() && attempt < 3 {
				continue
			}
			require.NoError(t, err)
			serveEcho(t, ln)
			ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
			err = callEcho(ctx, client, []byte("again"), grpc.WaitForReady(true))
			if status.Code(err) == codes.Unavailable {
				// That call was the one to find the old connection dead.
				err = callEcho(ctx, client, []byte("again"), grpc.WaitForReady(true))
			}
			cancel()
			require.NoError(t, err)
			return
		}
	})
}
