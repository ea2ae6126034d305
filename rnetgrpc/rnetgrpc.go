// Package rnetgrpc runs gRPC over the best transport that both ends have:
// shared memory, RDMA or kernel TCP.
//
// A client adds one option:
//
//	conn, err := grpc.NewClient(target, rnetgrpc.DialOption(), credentials)
//
// A server needs nothing from this package, only a listener from rnet:
//
//	ln, err := rnet.Listen("tcp", ":50051")
//	err = server.Serve(ln)
//
// Either end may change first, since each still speaks plain TCP. Credentials,
// keepalive, name resolution and load balancing work as before. As with any
// custom dialer, gRPC ignores HTTPS_PROXY.
package rnetgrpc

import (
	"cmp"
	"context"
	"net"
	"strings"

	"google.golang.org/grpc"

	"github.com/rsock-go/rnet"
)

// DialOption makes a client connect through rnet. A "unix:" target still gets
// its Unix socket.
func DialOption() grpc.DialOption { return WithDialer(nil) }

// WithDialer is [DialOption] with the settings of dialer, which must not change
// afterwards. Nil means the zero Dialer.
func WithDialer(dialer *rnet.Dialer) grpc.DialOption {
	dialer = cmp.Or(dialer, new(rnet.Dialer))
	return grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		if path, ok := unixSocket(address); ok {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
		return dialer.DialContext(ctx, "tcp", address)
	})
}

// unixSocket recognises the forms in which gRPC hands a Unix target to a dialer.
func unixSocket(address string) (path string, ok bool) {
	for _, scheme := range []string{"unix://", "unix:"} {
		if path, ok := strings.CutPrefix(address, scheme); ok {
			return path, true
		}
	}
	abstract := strings.HasPrefix(address, "@") || strings.HasPrefix(address, "\x00")
	return address, abstract
}
