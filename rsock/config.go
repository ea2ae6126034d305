package rsock

import (
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

// DefaultBacklog is the [ListenConfig.Backlog] that zero stands for: 4096.
const DefaultBacklog = stack.DefaultBacklog

// StackConfig sets the limits that a stack's connections share. The zero value
// works.
type StackConfig struct {
	// Network names the stack in errors. Empty means "rdma".
	Network string
	// MemoryLimit bounds registered memory and the queues' rings, in bytes, on
	// devices that pin them. Zero means RLIMIT_MEMLOCK, and at most 4 GiB.
	MemoryLimit int64
	// UnreadLimit bounds the bytes that grown windows may promise. Once unread
	// bytes take as much ordinary memory, every window reopens only to 16 KiB.
	// Zero means 512 MiB.
	UnreadLimit int64
	// SegmentSize is the size of a registered buffer, and so of the largest
	// message with its header of 16 bytes, from 256 bytes to 1 MiB. Zero means a
	// header and 16, 32 or 64 KiB, as MemoryLimit allows.
	SegmentSize int
	// NoSRQ gives each connection a receive queue of its own, as on a device
	// that has no shared one. Credits alone then prevent RNR.
	NoSRQ bool
}

// Config sets up a connection. The zero value works.
type Config struct {
	// ReadBuffer fixes the receive window, as [Conn.SetReadBuffer] does. Zero
	// starts it at 256 KiB and lets it grow to 4 MiB.
	ReadBuffer int
	// WriteBuffer is as [Conn.SetWriteBuffer]. Zero means 2 MiB.
	WriteBuffer int
	// SpinTime is about how long a blocked call polls before it sleeps, up to
	// 100 ms. Zero means about 100 µs, and a negative one never spins.
	SpinTime time.Duration
	// KeepAlive and KeepAliveConfig are as in net.Dialer.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	// HandshakeTimeout bounds a listener's wait for a dialer that it has
	// answered. Zero means 10 s.
	HandshakeTimeout time.Duration
	// Path selects the device and port. A zero AckTimeout means 1 s.
	Path ibv.Path
}

// Validate returns an error that names the first bad field.
func (c Config) Validate() error { return stack.Config(c).Validate() }

// DialConfig sets up [Stack.Dial]. The zero value works.
type DialConfig struct {
	Config
	// Source is the local address. Zero parts are chosen by the provider.
	Source netip.AddrPort
}

// ListenConfig sets up [Stack.Listen]. The zero value works.
type ListenConfig struct {
	Config
	// Backlog bounds the connections that Accept has not yet returned, those in
	// their handshake too. A dial past it is refused. Zero means DefaultBacklog.
	Backlog int
	// IPv6Only keeps IPv4 away from a listener on the unspecified IPv6 address.
	IPv6Only bool
	// Admit, if set, decides on each request before a queue pair or buffer is
	// spent on it. Calls may overlap.
	Admit func(Request) bool
}

// A Request is a dialer's attempt, as [ListenConfig.Admit] sees it.
type Request struct {
	Local, Remote netip.AddrPort
}
