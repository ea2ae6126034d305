package work

import (
	"bytes"
	"context"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/rnetgrpc"
)

const grpcBulkMessage = 1 << 20

// A grpcStyle is how both ends use gRPC. It is the same on every contender.
type grpcStyle struct {
	size  int
	stock bool // gRPC's own constructors and settings, not rnetgrpc's
	raw   bool // rawCodec, not protobuf
}

func (s grpcStyle) family(prefix string, limit int) family {
	return family{prefix, limit, stats.Rate, contender.FullConn, s.calls, s.serve}
}

// calls has all callers share one connection, as gRPC clients do.
func (s grpcStyle) calls(c *Client, callers int) (stats.Figures, error) {
	newClient, withDialer := rnetgrpc.NewClient, rnetgrpc.WithContextDialer
	if s.stock {
		newClient, withDialer = grpc.NewClient, grpc.WithContextDialer
	}
	conn, err := newClient("passthrough:///"+authority, grpc.WithTransportCredentials(insecure.NewCredentials()),
		withDialer(func(context.Context, string) (net.Conn, error) { return c.dial(c.Peers[0]) }))
	if err != nil {
		return nil, err
	}
	var options []grpc.CallOption
	if s.raw {
		options = append(options, grpc.CallContentSubtype(rawCodec{}.Name()))
	}
	request := wrapperspb.Bytes(pattern(s.size))
	workers, replies := make([]*worker, callers), make([]wrapperspb.BytesValue, callers)
	for i := range workers {
		workers[i] = &worker{op: func() error { return conn.Invoke(context.Background(), "/Echo/Echo", request, &replies[i], options...) }}
	}
	f, err := c.measure(0, workers...)
	for i := 0; i < callers && err == nil; i++ {
		if !bytes.Equal(replies[i].GetValue(), request.GetValue()) {
			return nil, errWrongEcho
		}
	}
	return f, err
}

// serve offers what protoc would make of
//
//	service Echo { rpc Echo(BytesValue) returns (BytesValue); }
func (s grpcStyle) serve(_ *Server, ln net.Listener) error {
	var server interface {
		grpc.ServiceRegistrar
		Serve(net.Listener) error
	}
	if s.stock {
		server = grpc.NewServer()
	} else {
		server = rnetgrpc.NewServer()
	}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "Echo", Methods: []grpc.MethodDesc{{MethodName: "Echo", Handler: s.echo}}}, nil)
	return server.Serve(ln)
}

func (s grpcStyle) echo(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (message any, _ error) {
	if s.raw {
		message = new(mem.BufferSlice)
	} else {
		message = new(wrapperspb.BytesValue)
	}
	return message, decode(message)
}

// rawCodec sends bytes as they are. The server returns the buffers that it got,
// and the client copies them into memory that it uses again.
type rawCodec struct{}

func init() { encoding.RegisterCodecV2(rawCodec{}) }

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(message any) (mem.BufferSlice, error) {
	if received, ok := message.(*mem.BufferSlice); ok {
		return *received, nil
	}
	return mem.BufferSlice{mem.SliceBuffer(message.(*wrapperspb.BytesValue).GetValue())}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, message any) error {
	if received, ok := message.(*mem.BufferSlice); ok {
		data.Ref() // gRPC frees it again once it is sent
		*received = data
		return nil
	}
	reply := message.(*wrapperspb.BytesValue)
	reply.Value = slices.Grow(reply.GetValue()[:0], data.Len())[:data.Len()]
	data.CopyTo(reply.GetValue())
	return nil
}
