package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

const (
	defaultNegotiationTimeout = 2 * time.Second
	maxBacklog                = 1 << 20
)

// Options are what dialing and listening share. Errors name the fields as
// package rnet spells them.
type Options struct {
	// Host has the transports. Nil means [Default], or in a synctest bubble what
	// can stand in for it.
	Host *Host
	// Transports lists those allowed. Empty allows all.
	Transports []Transport
	// ShmDir is the folder in which ends in different network namespaces meet, or empty.
	ShmDir string
	// Stream tunes connections over shm and RDMA.
	Stream stack.Config
	// FabricAddr maps a host's address to its address on the fabric.
	FabricAddr func(netip.Addr) netip.Addr
}

// DialConfig tunes [Dial]. The zero value works.
type DialConfig struct {
	Options
	// Net makes the kernel's connections, and gives every transport its time
	// limits, local address and resolver.
	Net                net.Dialer
	PreferSubnet       netip.Prefix
	NegotiationTimeout time.Duration
	// Connect, if set, makes each kernel connection in place of kernel.DialContext.
	Connect func(ctx context.Context, kernel *net.Dialer, network, address string) (net.Conn, error)
}

// ListenConfig tunes [Listen]. The zero value works.
type ListenConfig struct {
	Options
	// Net makes the kernel's listener.
	Net     net.ListenConfig
	Backlog int
	Admit   func(peer netip.AddrPort) bool
	// Bind, if set, makes the kernel's listener in place of kernel.Listen.
	Bind func(ctx context.Context, kernel *net.ListenConfig, network, address string) (net.Listener, error)

	// keepAlive is for the connections of an adopted listener, which package net has set up.
	keepAlive *net.KeepAliveConfig
}

func (c *DialConfig) connect(ctx context.Context, kernel *net.Dialer, network, address string) (net.Conn, error) {
	if c.Connect != nil {
		return c.Connect(ctx, kernel, network, address)
	}
	return kernel.DialContext(ctx, network, address)
}

func (c *ListenConfig) bind(ctx context.Context, kernel *net.ListenConfig, network, address string) (net.Listener, error) {
	if c.Bind != nil {
		return c.Bind(ctx, kernel, network, address)
	}
	return kernel.Listen(ctx, network, address)
}

// exclusions says, for each transport, what forbids it. Nil allows it.
type exclusions [transportCount]error

var (
	errExcludedByField = errors.New("excluded by the Transports option")
	errExcludedByEnv   = settings.Transports.Blame(errors.New("excluded by " + settings.Transports.Name))
	errNothingInCommon = settings.Transports.Blame(errors.New("the Transports option and " + settings.Transports.Name + " have no transport in common"))
)

// check validates the options for a network, and applies the environment. A
// malformed variable fails only the calls that may use its transport.
func (o *Options) check(nw network) (excluded exclusions, err error) {
	for _, transport := range o.Transports {
		if transport >= transportCount {
			return excluded, fmt.Errorf("invalid Transports: %v is not TCP, SHM or RDMA", transport)
		}
	}
	if err := o.Stream.Validate(); err != nil {
		return excluded, err
	}
	fromEnv, err := settings.Transports.Read()
	if err != nil && !o.onlyTCP() {
		return excluded, err
	}
	for transport := range transportCount {
		if len(o.Transports) > 0 && !slices.Contains(o.Transports, transport) {
			excluded[transport] = errExcludedByField
		} else if len(fromEnv) > 0 && !slices.Contains(fromEnv, transport.String()) {
			excluded[transport] = errExcludedByEnv
		}
	}
	if nw.transport != TCP && excluded[nw.transport] != nil {
		return excluded, fmt.Errorf("%v is %w", nw.transport, excluded[nw.transport])
	}
	if !slices.Contains(excluded[:], nil) {
		return excluded, errNothingInCommon
	}
	for _, transport := range fastTransports {
		mayUse := excluded[transport] == nil && (nw.transport == TCP || nw.transport == transport)
		if mayUse && processEnvironment().malformed[transport] != nil {
			return excluded, processEnvironment().malformed[transport]
		}
	}
	return excluded, nil
}

// onlyTCP reports whether the program has switched the other transports off.
func (o *Options) onlyTCP() bool {
	return len(o.Transports) > 0 && !slices.ContainsFunc(o.Transports, func(transport Transport) bool { return transport != TCP })
}

func (c *DialConfig) place(nw network) (placement, error) {
	if c.PreferSubnet != (netip.Prefix{}) && !c.PreferSubnet.IsValid() {
		return placement{}, errors.New("invalid PreferSubnet: the prefix length does not fit the address")
	}
	if c.NegotiationTimeout < 0 {
		return placement{}, fmt.Errorf("invalid NegotiationTimeout: %v is negative", c.NegotiationTimeout)
	}
	return c.Options.place(nw)
}

func (c *ListenConfig) place(nw network) (placement, error) {
	if c.Backlog < 0 || c.Backlog > maxBacklog {
		return placement{}, fmt.Errorf("invalid Backlog: %d is not between 0 and %d", c.Backlog, maxBacklog)
	}
	return c.Options.place(nw)
}

func (c *ListenConfig) admits(peer netip.AddrPort) bool { return c.Admit == nil || c.Admit(peer) }

// addrOn returns the address by which a transport reaches the host at addr.
func (o *Options) addrOn(transport Transport, addr netip.AddrPort) netip.AddrPort {
	if transport == RDMA && o.FabricAddr != nil && !addr.Addr().IsUnspecified() {
		if mapped := o.FabricAddr(addr.Addr()); mapped.IsValid() {
			return netip.AddrPortFrom(mapped.Unmap(), addr.Port())
		}
	}
	return addr
}
