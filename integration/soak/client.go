package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rsock-go/rnet"
)

type client struct {
	network            string
	server             addresses
	keepAlive, oneShot *http.Transport
	grpc               *grpc.ClientConn
	// stream lasts the whole run, so gRPC cannot hide a lost connection by
	// making another. One worker uses it.
	stream    testpb.TestService_FullDuplexCallClient
	streaming context.Context
	endStream context.CancelFunc

	mu    sync.Mutex
	dials map[rnet.Transport]int
}

const httpWorkers = 4

func newClient(network string, server addresses) (c *client, err error) {
	c = &client{network: network, server: server, dials: map[rnet.Transport]int{}}
	dial := func(ctx context.Context, _, address string) (net.Conn, error) { return c.dial(ctx, address) }
	c.keepAlive = &http.Transport{DialContext: dial, MaxIdleConnsPerHost: httpWorkers}
	c.oneShot = &http.Transport{DialContext: dial, DisableKeepAlives: true}
	c.streaming, c.endStream = context.WithCancel(context.Background())
	c.grpc, err = grpc.NewClient("passthrough:///"+server.GRPC,
		grpc.WithContextDialer(c.dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	return c, err
}

func (c *client) close() {
	c.endStream()
	_ = c.grpc.Close()
	c.keepAlive.CloseIdleConnections()
}

func (c *client) jobs() []job {
	return []job{
		{"http", httpWorkers, c.post(c.keepAlive)},
		{"http-close", 1, c.post(c.oneShot)},
		{"grpc", 4, c.call},
		{"grpc-stream", 1, c.exchange},
		{"half-close", 1, c.echoOnNewConn(endHalfClose)},
		{"reset", 1, c.echoOnNewConn(endReset)},
	}
}

func (c *client) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := rnet.DialContext(ctx, c.network, address)
	if err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.dials[rnet.TransportOf(conn)]++
	}
	return conn, err
}

// dialed counts the connections by transport.
func (c *client) dialed() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var counts []string
	for _, transport := range slices.Sorted(maps.Keys(c.dials)) {
		counts = append(counts, fmt.Sprintf("%d on %v", c.dials[transport], transport))
	}
	return strings.Join(counts, ", ")
}

func (c *client) post(transport *http.Transport) func(context.Context, []byte) ([]byte, error) {
	return func(ctx context.Context, payload []byte) ([]byte, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+c.server.HTTP, bytes.NewReader(payload))
		if err != nil {
			return nil, err
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return nil, err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return nil, fmt.Errorf("status %d", response.StatusCode)
		}
		return io.ReadAll(response.Body)
	}
}

func (c *client) call(ctx context.Context, payload []byte) ([]byte, error) {
	response, err := testpb.NewTestServiceClient(c.grpc).UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: payload}})
	return response.GetPayload().GetBody(), err
}

func (c *client) exchange(ctx context.Context, payload []byte) (_ []byte, err error) {
	defer context.AfterFunc(ctx, c.endStream)()
	if c.stream == nil {
		if c.stream, err = testpb.NewTestServiceClient(c.grpc).FullDuplexCall(c.streaming); err != nil {
			return nil, err
		}
	}
	// When Send says EOF, Recv has the reason.
	err = c.stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: payload}})
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	response, err := c.stream.Recv()
	return response.GetPayload().GetBody(), err
}

// echoOnNewConn echoes over a connection of its own.
func (c *client) echoOnNewConn(end ending) func(context.Context, []byte) ([]byte, error) {
	return func(ctx context.Context, payload []byte) (reply []byte, err error) {
		dialed, err := c.dial(ctx, c.server.Echo)
		if err != nil {
			return nil, err
		}
		conn := dialed.(rnet.Conn)
		defer func() { err = errors.Join(err, conn.Close()) }()
		deadline, _ := ctx.Deadline()
		if err := conn.SetDeadline(deadline); err != nil {
			return nil, err
		}
		sent := make(chan error, 1)
		go func() {
			_, err := rnet.WriteBuffers(conn, [][]byte{{byte(end)}, payload})
			if err == nil && end == endHalfClose {
				err = conn.CloseWrite()
			}
			sent <- err
		}()
		if end == endHalfClose {
			reply, err = io.ReadAll(conn)
			return reply, errors.Join(err, <-sent)
		}
		reply = make([]byte, len(payload))
		_, err = io.ReadFull(conn, reply)
		return reply, errors.Join(err, <-sent, conn.SetLinger(0))
	}
}
