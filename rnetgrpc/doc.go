// Package rnetgrpc runs gRPC over the best transport that both ends have:
// shared memory, RDMA or kernel TCP.
//
// A client and a server each change the package that makes them:
//
//	conn, err := rnetgrpc.NewClient(target, credentials)
//
//	ln, err := rnet.Listen("tcp", ":50051")
//	server := rnetgrpc.NewServer()
//	err = server.Serve(ln)
//
// Either end may change first, since each still speaks plain TCP. Credentials,
// keepalive, name resolution and load balancing work as before. As with any
// custom dialer, gRPC ignores HTTPS_PROXY.
//
// Where other code makes the client or the server, give the first [DialOption]
// and the second a listener from rnet. They then keep gRPC's own settings.
//
// # Settings
//
// [NewClient] and [NewServer] differ from gRPC's in these defaults, which the
// caller's options override:
//
//   - Flow-control windows are fixed, at 4 MiB for a stream and 16 MiB for a
//     connection. gRPC's start at 64 KiB, and grow to 16 MiB by timing pings.
//     Each stream whose handler does not read can thus hold 4 MiB. gRPC renews the
//     connection's window regardless, so only [grpc.MaxConcurrentStreams] bounds the sum.
//   - A server keeps 64 goroutines for calls, whose stacks need not grow anew
//     each time. Further calls get goroutines of their own.
//
// # What gRPC does only for a *net.TCPConn
//
// An idle connection without TLS holds no read buffer, here as on TCP.
//
// gRPC sets TCP_USER_TIMEOUT to keepalive's timeout: always on a server, where
// the default is 20 s, and on a client that has keepalive. [NewClient] and
// [NewServer] do the same for the TCP connection under a path. They cannot look
// into gRPC's options, so give them this package's [WithKeepaliveParams] and
// [KeepaliveParams] in place of gRPC's.
//
// Channelz lists no socket options for the listener of a [Server].
// Credentials reach rnet's own connection through the method NetConn.
package rnetgrpc
