package survive

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"

	"github.com/hashicorp/yamux"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

const downloadSize, messageSize, yamuxStreams = 64 << 10, 12 << 10, 2

// A protocol's server runs until its listener is closed. Its client runs until
// l.next says stop, and checks every byte.
type protocol struct {
	name  string
	serve func(net.Listener)
	run   func(l *load) error
}

var protocols = []protocol{{"HTTP", serveHTTP, download}, {"yamux", serveYamux, echoOverYamux}, {"gRPC", serveGRPC, echoOverGRPC}}

func serveHTTP(ln net.Listener) {
	_ = http.Serve(ln, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seed, _ := strconv.ParseUint(r.URL.RawQuery, 10, 64) // a wrong one gives wrong bytes
		_, _ = w.Write(testbed.Bytes(seed, downloadSize))
	}))
}

func download(l *load) error {
	transport := &http.Transport{MaxConnsPerHost: 1, DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
		return l.dial(ctx, address)
	}}
	l.closeLater(transport.CloseIdleConnections)
	for l.next() {
		response, err := (&http.Client{Transport: transport}).Get(fmt.Sprintf("http://%s/?%d", l.address, l.seed))
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		if err = errors.Join(err, response.Body.Close()); err != nil {
			return fmt.Errorf("after %d bytes of a download: %w", len(body), err)
		}
		if err := compare(testbed.Bytes(l.seed, downloadSize), body); err != nil {
			return err
		}
	}
	return nil
}

// echoAll echoes each connection that ln accepts.
func echoAll(ln net.Listener) {
	serveEach(ln, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
}

func serveEach(ln net.Listener, handle func(net.Conn)) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			handle(conn)
		}()
	}
}

func echo(conn net.Conn, sent []byte) error {
	written := testbed.Go(func() error {
		_, err := conn.Write(sent)
		return err
	})
	got := make([]byte, len(sent))
	if n, err := io.ReadFull(conn, got); err != nil {
		return fmt.Errorf("after %d bytes of an echo: %w", n, err)
	}
	return errors.Join(<-written, compare(sent, got))
}

func serveYamux(ln net.Listener) {
	serveEach(ln, func(conn net.Conn) {
		if session, err := yamux.Server(conn, nil); err == nil {
			defer session.Close()
			echoAll(session)
		}
	})
}

func echoOverYamux(l *load) error {
	conn, err := l.dial(context.Background(), l.address)
	if err != nil {
		return err
	}
	session, err := yamux.Client(conn, nil)
	if err != nil {
		return err
	}
	l.closeLater(func() { _ = session.Close() })
	var streams [yamuxStreams]net.Conn
	for i := range streams {
		if streams[i], err = session.Open(); err != nil {
			return err
		}
	}
	for l.next() {
		var echoes errgroup.Group
		for i, stream := range streams {
			echoes.Go(func() error { return echo(stream, testbed.Bytes(l.seed*yamuxStreams+uint64(i), messageSize)) })
		}
		if err := echoes.Wait(); err != nil {
			return err
		}
	}
	return nil
}

type echoService struct {
	testpb.UnimplementedTestServiceServer
}

func (echoService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}

func serveGRPC(ln net.Listener) {
	server := grpc.NewServer()
	defer server.Stop()
	testpb.RegisterTestServiceServer(server, echoService{})
	_ = server.Serve(ln)
}

func echoOverGRPC(l *load) error {
	conn, err := grpc.NewClient("passthrough:///"+l.address, grpc.WithContextDialer(l.dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	l.closeLater(func() { _ = conn.Close() })
	stream, err := testpb.NewTestServiceClient(conn).FullDuplexCall(context.Background())
	if err != nil {
		return err
	}
	for l.next() {
		sent := testbed.Bytes(l.seed, messageSize)
		// Recv has the cause of a Send's failure.
		_ = stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: sent}})
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := compare(sent, response.GetPayload().GetBody()); err != nil {
			return err
		}
	}
	return nil
}
