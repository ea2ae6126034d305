package rnet

import (
	"net"

	"github.com/rsock-go/rnet/internal/negotiate"
)

// A Transport is what carries a connection's bytes.
type Transport uint8

// The transports.
const (
	// TCP is the kernel's TCP.
	TCP = Transport(negotiate.TCP)
	// SHM is memory shared by two processes of one host.
	SHM = Transport(negotiate.SHM)
	// RDMA is an InfiniBand, RoCE or iWARP adapter.
	RDMA = Transport(negotiate.RDMA)
)

// String returns "tcp", "shm" or "rdma".
func (t Transport) String() string { return negotiate.Transport(t).String() }

// TransportOf returns the transport of conn's path, or TCP while it has none that
// works. So on network "tcp" the answer can change, and kernel TCP may carry some
// bytes whatever it is: [StatsOf] counts them. It does no I/O.
//
// It looks through *tls.Conn and any other wrapper with a method NetConn() net.Conn.
// For a connection that it does not know, it returns TCP.
func TransportOf(conn net.Conn) Transport { return Transport(negotiate.TransportOf(conn)) }
