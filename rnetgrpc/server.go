package rnetgrpc

import (
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
)

// A Server is a gRPC server whose Serve knows rnet's connections.
type Server struct {
	*grpc.Server
	userTimeout time.Duration
}

// NewServer is [grpc.NewServer] with the package's settings. Its goroutines last
// until Stop or GracefulStop.
func NewServer(options ...grpc.ServerOption) *Server {
	options = slices.Concat([]grpc.ServerOption{
		grpc.StaticStreamWindowSize(streamWindow), grpc.StaticConnWindowSize(connWindow), grpc.NumStreamWorkers(streamWorkers),
	}, options)
	s := &Server{grpc.NewServer(options...), defaultKeepaliveTimeout}
	for _, option := range options {
		if option, ok := option.(serverKeepalive); ok {
			s.userTimeout = option.userTimeout
		}
	}
	return s
}

// Serve is [grpc.Server.Serve]. The listener may be rnet's or any other.
func (s *Server) Serve(ln net.Listener) error { return s.Server.Serve(&listener{ln, s.userTimeout}) }

type listener struct {
	net.Listener
	userTimeout time.Duration
}

func (l *listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return adapt(conn, l.userTimeout), nil
}

// KeepaliveParams is [grpc.KeepaliveParams], in a form from which [NewServer] can
// also set TCP_USER_TIMEOUT.
func KeepaliveParams(params keepalive.ServerParameters) grpc.ServerOption {
	return serverKeepalive{grpc.KeepaliveParams(params), userTimeoutFor(params.Time, params.Timeout)}
}

type serverKeepalive struct {
	grpc.ServerOption
	userTimeout time.Duration
}
