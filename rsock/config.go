package rsock

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// MaxTag is the longest [DialConfig.Tag]: 32 bytes.
const MaxTag = wire.MaxTag

// DefaultBacklog is the [ListenConfig.Backlog] that zero stands for.
const DefaultBacklog = 4096

const (
	defaultHandshakeTimeout = 10 * time.Second
	defaultAckTimeout       = time.Second
	defaultUnreadLimit      = 512 << 20
	maxSpinTime             = 100 * time.Millisecond
	// transportRetries is the most that every device takes as finite.
	transportRetries = 6
)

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
	// message, from 256 bytes to 1 MiB. Zero means 32 KiB, or 16 KiB when
	// MemoryLimit is under 64 MiB.
	SegmentSize int
	// NoSRQ gives each connection a receive queue of its own, as on a device
	// that has no shared one. Credits alone then prevent RNR.
	NoSRQ bool
}

func (c StackConfig) validate() error {
	switch {
	case c.MemoryLimit < 0:
		return fmt.Errorf("MemoryLimit %d is negative", c.MemoryLimit)
	case c.UnreadLimit < 0:
		return fmt.Errorf("UnreadLimit %d is negative", c.UnreadLimit)
	case c.SegmentSize != 0 && (c.SegmentSize < wire.MinSegment || c.SegmentSize > wire.MaxSegment):
		return fmt.Errorf("SegmentSize %d is outside %d to %d", c.SegmentSize, wire.MinSegment, wire.MaxSegment)
	}
	return nil
}

// Config sets up a connection. The zero value works.
type Config struct {
	// ReadBuffer fixes the receive window, as [Conn.SetReadBuffer] does. Zero
	// starts it at 256 KiB and lets it grow to 4 MiB.
	ReadBuffer int
	// WriteBuffer is as [Conn.SetWriteBuffer]. Zero means 2 MiB.
	WriteBuffer int
	// SpinTime bounds how long a blocked call polls before it sleeps, up to
	// 100 ms. Zero means about 100 µs, and a negative one never spins.
	SpinTime time.Duration
	// KeepAlive and KeepAliveConfig are as in net.Dialer.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	// HandshakeTimeout bounds a listener's wait for a dialer that it has
	// answered. Zero means 10 s.
	HandshakeTimeout time.Duration
	// PreambleSent and PreambleReceived are how many bytes at the start of each
	// direction are not the application's. The counters leave them out.
	PreambleSent, PreambleReceived int
	// Path selects the device and port. A zero AckTimeout means 1 s.
	Path ibv.Path
}

// Validate returns an error that names the first bad field.
func (c Config) Validate() error {
	switch {
	case c.ReadBuffer < 0 || c.ReadBuffer > credits.MaxWindow:
		return fmt.Errorf("ReadBuffer %d is outside 0 to %d", c.ReadBuffer, credits.MaxWindow)
	case c.WriteBuffer < 0:
		return fmt.Errorf("WriteBuffer %d is negative", c.WriteBuffer)
	case c.SpinTime > maxSpinTime:
		return fmt.Errorf("SpinTime %v is over %v", c.SpinTime, maxSpinTime)
	case c.HandshakeTimeout < 0:
		return fmt.Errorf("HandshakeTimeout %v is negative", c.HandshakeTimeout)
	case c.Path.Port < 0 || c.Path.Port > 255:
		return fmt.Errorf("field Port is %d, outside 0 to 255", c.Path.Port)
	case c.Path.AckTimeout < 0:
		return errors.New("AckTimeout is negative")
	}
	return nil
}

func (c Config) path() ibv.Path {
	c.Path.AckTimeout = cmp.Or(c.Path.AckTimeout, defaultAckTimeout)
	return c.Path
}

// keepAlive merges the two fields as package net does.
func (c Config) keepAlive() net.KeepAliveConfig {
	if !c.KeepAliveConfig.Enable && c.KeepAlive >= 0 {
		return net.KeepAliveConfig{Enable: true, Idle: c.KeepAlive}
	}
	return c.KeepAliveConfig
}

// DialConfig sets up [Stack.Dial]. The zero value works.
type DialConfig struct {
	Config
	// Source is the local address. Zero parts are chosen by the provider.
	Source netip.AddrPort
	// Tag travels with the request, for the listener to see. At most MaxTag bytes.
	Tag []byte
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
	// Screen, if set, follows Admit, for a caller that keeps state for each
	// request. An error refuses the request. Otherwise abandoned, unless nil, is
	// called if the handshake fails while the listener is open. It must not
	// block, or call the listener.
	Screen func(Request) (abandoned func(), refusal error)
}

// A Request is a dialer's attempt, as [ListenConfig.Admit] sees it.
type Request struct {
	Local, Remote netip.AddrPort
	Tag           []byte
}
