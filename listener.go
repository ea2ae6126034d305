package rnet

import (
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/negotiate"
)

// Listener is what every listener of the networks tcp, rdma and shm implements.
// Assert this type where a program asserted *net.TCPListener. Those of network
// tcp also have its methods SyscallConn and File.
type Listener interface {
	net.Listener
	// SetDeadline sets the deadline of Accept. The zero time means none.
	SetDeadline(t time.Time) error
}

// A ListenConfig holds options for listening. The zero value works. The fields
// up to KeepAliveConfig mean what they mean in [net.ListenConfig].
type ListenConfig struct {
	// Control sees the kernel's socket before it is bound. After an option that
	// steers, signs or defers connections, the listener serves kernel TCP only.
	// On the networks rdma and shm it is not called.
	Control func(network, address string, c syscall.RawConn) error
	// KeepAlive and KeepAliveConfig set the probes of accepted connections.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Transports lists the transports allowed, in any order. Empty allows all.
	// RNET_TRANSPORTS can only narrow it. Without TCP, network tcp still holds
	// the TCP port, and resets the connections that would stay there. The others
	// are bare paths, which end when their transport fails.
	Transports []Transport
	// ShmDir is the folder of [Dialer.ShmDir]. A listener must be able to write to it.
	ShmDir string
	// Device and Port restrict RDMA to one adapter and one of its ports, as in
	// [Dialer].
	Device string
	Port   int
	// TrafficClass, AckTimeout, ReadBuffer, WriteBuffer and SpinTime tune
	// accepted connections, as in [Dialer].
	TrafficClass            uint8
	AckTimeout              time.Duration
	ReadBuffer, WriteBuffer int
	SpinTime                time.Duration

	// Backlog bounds the connections that wait for Accept. Zero means 4096,
	// and leaves the kernel's own queue at the system's limit.
	Backlog int
	// HandshakeTimeout is how long a dialer on shm or RDMA may hold a place in
	// the backlog before it completes its handshake. Zero means 10 s.
	HandshakeTimeout time.Duration
	// Admit filters peers before any memory or queue is spent on them: false
	// refuses the connection. Nil admits all. It must be quick and safe for
	// concurrent use.
	//
	// On the networks rdma and shm no packet filter sees the traffic, and Admit
	// is the only one. On network tcp a client that offers a path is asked about
	// twice: first by its address with port 0, before memory is spent, and then by
	// the address and port of its TCP connection. Both answers must be true.
	Admit func(peer netip.AddrPort) bool
	// FabricAddr is the map of [Dialer.FabricAddr]. It tells the listener which
	// fabric address may speak for a TCP client, and where to listen for RDMA
	// if its own address is not a wildcard.
	FabricAddr func(host netip.Addr) netip.Addr

	multipath multipath
}

// Listen listens at address on the named network, as [net.Listen] does. On
// network tcp it serves kernel TCP, shm and RDMA on one port, and fails only if
// TCP does. Connections get their later paths through a second port on shm or RDMA,
// which stays open after Close for as long as they need it.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen listens at address on the named network. The context covers name
// resolution and not the listener. Errors are *net.OpError.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	return negotiate.Listen(ctx, network, address, lc.config())
}

// ListenPacket is [net.ListenConfig.ListenPacket]. Packets have no fast path.
func (lc *ListenConfig) ListenPacket(ctx context.Context, network, address string) (net.PacketConn, error) {
	return new(lc.kernel()).ListenPacket(ctx, network, address)
}

// MultipathTCP is [net.ListenConfig.MultipathTCP].
func (lc *ListenConfig) MultipathTCP() bool { return new(lc.kernel()).MultipathTCP() }

// SetMultipathTCP is [net.ListenConfig.SetMultipathTCP]. Either way, clients that
// do not use Multipath TCP get the fast paths.
func (lc *ListenConfig) SetMultipathTCP(use bool) { lc.multipath = multipath{true, use} }

// FileListener is [net.FileListener] followed by [Adopt]. Closing the listener
// does not affect f, nor closing f the listener.
func FileListener(f *os.File) (net.Listener, error) {
	if f == nil {
		return nil, &net.OpError{Op: "file", Net: "file+net", Err: syscall.EINVAL}
	}
	ln, err := net.FileListener(f)
	if err != nil {
		return nil, err
	}
	adopted, err := Adopt(ln)
	if err != nil {
		_ = ln.Close()
	}
	return adopted, err
}

// Adopt is [ListenConfig.Adopt] with no options.
func Adopt(ln net.Listener) (net.Listener, error) { return new(ListenConfig).Adopt(ln) }

// Adopt gives a *net.TCPListener the fast paths of network tcp, even if other
// processes accept from its socket too. Use the result in place of ln: it has no
// deadline, and closes ln when it is closed. After an error ln is still the caller's.
//
// A listener of this package, or of another network than tcp, is returned as it
// is. A wrapper, such as that of crypto/tls, is an error: adopt first, and then wrap.
//
// Control is not called. An option of the socket that steers, signs or defers
// connections keeps them on kernel TCP. If KeepAlive and KeepAliveConfig are
// zero, connections get the probes that ln gives them.
func (lc *ListenConfig) Adopt(ln net.Listener) (net.Listener, error) {
	return negotiate.Adopt(ln, lc.config())
}

func (lc *ListenConfig) kernel() net.ListenConfig {
	kernel := net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
	if lc.multipath.set {
		kernel.SetMultipathTCP(lc.multipath.use)
	}
	return kernel
}

func (lc *ListenConfig) config() negotiate.ListenConfig {
	options := (&Dialer{
		KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig, Transports: lc.Transports, FabricAddr: lc.FabricAddr,
		ShmDir: lc.ShmDir, Device: lc.Device, Port: lc.Port, TrafficClass: lc.TrafficClass, AckTimeout: lc.AckTimeout,
		ReadBuffer: lc.ReadBuffer, WriteBuffer: lc.WriteBuffer, SpinTime: lc.SpinTime,
	}).options()
	options.Stream.HandshakeTimeout = lc.HandshakeTimeout
	return negotiate.ListenConfig{
		Options: options,
		Net:     lc.kernel(),
		Backlog: lc.Backlog,
		Admit:   lc.Admit,
	}
}
