package rnetgrpc

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/rsock-go/rnet"
)

// NewClient is [grpc.NewClient] with [DialOption] and the package's settings.
func NewClient(target string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	options = slices.Concat([]grpc.DialOption{
		DialOption(), grpc.WithStaticStreamWindowSize(streamWindow), grpc.WithStaticConnWindowSize(connWindow),
	}, options)
	var timeout time.Duration
	for _, option := range options {
		if option, ok := option.(clientKeepalive); ok {
			timeout = option.userTimeout
		}
	}
	for i, option := range options {
		if option, ok := option.(dialOption); ok {
			options[i] = newDialOption(option.dial, timeout)
		}
	}
	return grpc.NewClient(target, options...)
}

// DialOption makes a client connect through rnet. A "unix:" target still gets
// its Unix socket.
func DialOption() grpc.DialOption { return WithDialer(nil) }

// WithDialer is [DialOption] with the settings of dialer, which must not change
// afterwards. Nil means the zero Dialer.
func WithDialer(dialer *rnet.Dialer) grpc.DialOption {
	dialer = cmp.Or(dialer, new(rnet.Dialer))
	return WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		if path, ok := unixSocket(address); ok {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
		return dialer.DialContext(ctx, "tcp", address)
	})
}

// WithContextDialer is [grpc.WithContextDialer] for a function that may return
// rnet's connections, such as those of network "rdma".
func WithContextDialer(dial func(ctx context.Context, address string) (net.Conn, error)) grpc.DialOption {
	return newDialOption(dial, 0)
}

type dialFunc = func(ctx context.Context, address string) (net.Conn, error)

// A dialOption keeps its function, so that NewClient can add a timeout to it.
type dialOption struct {
	grpc.DialOption
	dial dialFunc
}

func newDialOption(dial dialFunc, userTimeout time.Duration) grpc.DialOption {
	if dial == nil {
		return grpc.WithContextDialer(nil) // gRPC's own dialer
	}
	return dialOption{dial: dial, DialOption: grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := dial(ctx, address)
		if err != nil {
			return nil, err
		}
		return adapt(conn, userTimeout), nil
	})}
}

// WithKeepaliveParams is [grpc.WithKeepaliveParams], in a form from which
// [NewClient] can also set TCP_USER_TIMEOUT.
func WithKeepaliveParams(params keepalive.ClientParameters) grpc.DialOption {
	return clientKeepalive{grpc.WithKeepaliveParams(params), userTimeoutFor(params.Time, params.Timeout)}
}

type clientKeepalive struct {
	grpc.DialOption
	userTimeout time.Duration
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
