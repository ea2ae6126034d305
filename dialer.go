package rnet

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/negotiate"
)

// A Dialer holds options for connecting. The zero value works, and its methods
// may be called concurrently. The fields up to ControlContext mean what they
// mean in [net.Dialer].
type Dialer struct {
	// Timeout and Deadline bound the whole dial, the choice of transport included.
	Timeout  time.Duration
	Deadline time.Time
	// LocalAddr is the address to dial from: a *net.TCPAddr on rdma and shm too.
	LocalAddr net.Addr
	// DualStack has no effect. It lets code written for net.Dialer compile.
	DualStack bool
	// FallbackDelay is the head start of a name's first address family on
	// network tcp. Zero means 300 ms; a negative value tries addresses in turn.
	FallbackDelay time.Duration
	// KeepAlive and KeepAliveConfig set the probes that find a dead peer.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	// Resolver looks up names. Nil means net.DefaultResolver.
	Resolver *net.Resolver
	// Control and ControlContext see the kernel's socket before any transport
	// contacts the address, and an error ends the dial. The connection keeps that
	// socket. An option that steers or signs packets, such as SO_MARK, keeps it on
	// kernel TCP. On the networks rdma and shm they are not called.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	// Transports lists the transports allowed, in any order. Empty allows all.
	// RNET_TRANSPORTS can only narrow it. Without TCP, a dial that would fall
	// back fails with a [*FallbackError], and a connection is a bare path, which
	// ends when its transport fails.
	Transports []Transport
	// ShmDir names a folder that this container shares with others on its host.
	// Network tcp then uses shm to a listener that has the same folder, though it is
	// in another network namespace or runs as another user. The folder's permissions
	// say who may take part. Empty means RNET_SHM_DIR. A folder that cannot be used
	// leaves the connection on TCP, and [FallbackReason] says why.
	ShmDir string
	// Device names the adapter, such as "mlx5_0". Empty means any, and on network
	// "tcp" connections then spread over the adapters and move between them.
	Device string
	// Port is the adapter's port, counted from 1. Zero means any.
	Port int
	// TrafficClass is the type-of-service byte of RDMA packets.
	TrafficClass uint8
	// AckTimeout is how long an adapter waits before it sends a packet again.
	// The path fails after seven tries, though network "tcp" leaves it sooner.
	// Zero means 1 s.
	AckTimeout time.Duration
	// ReadBuffer and WriteBuffer are the receive window and the send buffer in
	// bytes, on shm and RDMA. Zero means a window that grows from 256 KiB to
	// 4 MiB, and a send buffer of 2 MiB.
	ReadBuffer, WriteBuffer int
	// SpinTime is how long a blocked call polls before it sleeps, on shm and
	// RDMA, up to 100 ms. Zero means about 100 µs, and a negative value never
	// polls. A call that keeps polling in vain does so ever more rarely.
	SpinTime time.Duration

	// PreferSubnet puts a name's addresses within it ahead of the others.
	PreferSubnet netip.Prefix
	// FabricAddr maps a host's address to its address on the RDMA fabric, or to
	// the zero Addr to leave it as it is. TCP still goes to the address dialed.
	// On network tcp the listener needs [ListenConfig.FabricAddr] too. It may
	// be called concurrently, and more than once in a dial.
	FabricAddr func(host netip.Addr) netip.Addr
	// NegotiationTimeout bounds each wait for the peer while network tcp
	// chooses a transport. Zero means 2 s, and 300 ms for a host that has never
	// answered over RDMA.
	NegotiationTimeout time.Duration

	multipath multipath
}

// Dial connects to address on the named network, as [net.Dial] does.
func Dial(network, address string) (net.Conn, error) {
	return new(Dialer).Dial(network, address)
}

// DialTimeout is [Dial] with a time limit, which includes name resolution.
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	return (&Dialer{Timeout: timeout}).Dial(network, address)
}

// DialContext is [Dial] with a context, which covers the dial and not the
// connection.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial connects to address on the named network.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext connects to address on the named network. The context covers the
// dial and not the connection. Errors are *net.OpError.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := negotiate.Dial(ctx, network, address, d.config())
	return conn, exposeFallback(err)
}

// DialTCP is [net.Dialer.DialTCP]. A *net.TCPConn cannot have a fast path, so the
// connection stays on kernel TCP, and Transports must allow that. Use
// [Dialer.DialContext] to get a path, or build the program with rnet go.
func (d *Dialer) DialTCP(ctx context.Context, network string, laddr, raddr netip.AddrPort) (*net.TCPConn, error) {
	conn, err := negotiate.DialKernel(ctx, network, laddr, raddr, d.config())
	return conn, exposeFallback(err)
}

// DialUDP is [net.Dialer.DialUDP]. The connection has no fast path.
func (d *Dialer) DialUDP(ctx context.Context, network string, laddr, raddr netip.AddrPort) (*net.UDPConn, error) {
	return new(d.kernel()).DialUDP(ctx, network, laddr, raddr)
}

// DialIP is [net.Dialer.DialIP]. The connection has no fast path.
func (d *Dialer) DialIP(ctx context.Context, network string, laddr, raddr netip.Addr) (*net.IPConn, error) {
	return new(d.kernel()).DialIP(ctx, network, laddr, raddr)
}

// DialUnix is [net.Dialer.DialUnix]. The connection has no fast path.
func (d *Dialer) DialUnix(ctx context.Context, network string, laddr, raddr *net.UnixAddr) (*net.UnixConn, error) {
	return new(d.kernel()).DialUnix(ctx, network, laddr, raddr)
}

// MultipathTCP is [net.Dialer.MultipathTCP].
func (d *Dialer) MultipathTCP() bool { return new(d.kernel()).MultipathTCP() }

// SetMultipathTCP is [net.Dialer.SetMultipathTCP]. A Multipath TCP socket
// chooses its own ways, so its connection gets no fast path.
func (d *Dialer) SetMultipathTCP(use bool) { d.multipath = multipath{true, use} }

func (d *Dialer) kernel() net.Dialer {
	kernel := net.Dialer{
		Timeout:         d.Timeout,
		Deadline:        d.Deadline,
		LocalAddr:       d.LocalAddr,
		FallbackDelay:   d.FallbackDelay,
		KeepAlive:       d.KeepAlive,
		KeepAliveConfig: d.KeepAliveConfig,
		Resolver:        d.Resolver,
		Control:         d.Control,
		ControlContext:  d.ControlContext,
	}
	if d.multipath.set {
		kernel.SetMultipathTCP(d.multipath.use)
	}
	return kernel
}

func (d *Dialer) config() negotiate.DialConfig {
	return negotiate.DialConfig{
		Options:            d.options(),
		Net:                d.kernel(),
		PreferSubnet:       d.PreferSubnet,
		NegotiationTimeout: d.NegotiationTimeout,
	}
}
