package work

import (
	"bytes"
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

const grpcBulkMessage = 1 << 20

// echoService is what protoc would make of
//
//	service Echo { rpc Echo(BytesValue) returns (BytesValue); }
var echoService = grpc.ServiceDesc{
	ServiceName: "Echo",
	Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			message := new(wrapperspb.BytesValue)
			return message, decode(message)
		},
	}},
}

func (c *Client) grpcCalls(callers int) (stats.Figures, error) {
	return c.grpcEchoes(callers, smallMessage)
}

func (c *Client) grpcBulk(callers int) (stats.Figures, error) {
	return c.grpcEchoes(callers, grpcBulkMessage)
}

// grpcEchoes has all callers share one connection, as gRPC clients do.
func (c *Client) grpcEchoes(callers, size int) (stats.Figures, error) {
	conn, err := grpc.NewClient("passthrough:///"+authority,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return c.dial(c.Peers[0]) }))
	if err != nil {
		return nil, err
	}
	request := wrapperspb.Bytes(pattern(size))
	workers, replies := make([]*worker, callers), make([]wrapperspb.BytesValue, callers)
	for i := range workers {
		workers[i] = &worker{op: func() error { return conn.Invoke(context.Background(), "/Echo/Echo", request, &replies[i]) }}
	}
	f, err := c.measure(0, workers...)
	for i := range replies {
		if err == nil && !bytes.Equal(replies[i].GetValue(), request.GetValue()) {
			return nil, errWrongEcho
		}
	}
	return f, err
}

func serveGRPC(_ *Server, ln net.Listener) error {
	server := grpc.NewServer()
	server.RegisterService(&echoService, nil)
	return server.Serve(ln)
}
