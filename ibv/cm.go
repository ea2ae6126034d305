package ibv

import (
	"context"
	"net/netip"
	"time"
)

// MaxPrivateData is the private data that every provider can carry in a
// request, an acceptance or a rejection. It may arrive padded with zeros.
const MaxPrivateData = 56

// EndlessRNRRetry is the [ConnParams.RNRRetry] that never gives up.
const EndlessRNRRetry = 7

// A Provider is a connection manager: it finds the device behind an address
// and connects queue pairs over it.
type Provider interface {
	// Listen binds addr, where port 0 picks a free port. The unspecified IPv6
	// address takes IPv4 too. A wildcard serves every device, including those
	// that arrive later, and a loopback address serves this host only. Either
	// fails for a device's refusal only if no other device serves it.
	// Errors match EADDRINUSE and EADDRNOTAVAIL as they do for TCP.
	Listen(addr netip.AddrPort, opts ListenOptions) (Listener, error)

	// Resolve finds the device and route to dst, and returns an endpoint ready
	// for CreateQP and Connect. It may already know that nobody listens, and
	// then fails with ECONNREFUSED. With no route the error matches ErrNoRoute.
	Resolve(ctx context.Context, dst netip.AddrPort, opts DialOptions) (Endpoint, error)
}

// ListenOptions tune [Provider.Listen]. The zero value works.
type ListenOptions struct {
	// Backlog bounds the requests that Accept has not yet returned. Those past
	// it are rejected at once. Zero means 1024.
	Backlog int
	// IPv6Only keeps IPv4 away from a listener on the unspecified IPv6 address.
	IPv6Only bool
	// Path applies to every accepted connection. Requests that arrive on
	// another device or port than it names are rejected.
	Path Path
	// Optional may be nil.
	Optional *Optional
}

// DialOptions tune [Provider.Resolve]. The zero value works.
type DialOptions struct {
	// Source is the local address. Zero parts are chosen by the provider.
	Source netip.AddrPort
	Path   Path
	// Optional may be nil.
	Optional *Optional
}

// Path selects and tunes the way through the fabric. A provider without a
// fabric ignores it.
type Path struct {
	// Device names the adapter, such as "mlx5_0". Empty means any.
	Device string
	// Port is the adapter's port, counted from 1. Zero means any.
	Port int
	// TrafficClass is the IP type-of-service byte, which also selects the
	// service level.
	TrafficClass uint8
	// AckTimeout is the wait before a packet is sent again, rounded up to
	// 4.096 µs times a power of two. Zero keeps the route's own.
	AckTimeout time.Duration
	// AvoidTCPPorts rules out devices that connect through real TCP ports, as
	// iWARP does. A dial over one fails with ErrTCPPorts before it sends
	// anything, and a listener binds nothing on them.
	AvoidTCPPorts bool
	// Venue, if set, is where the two ends of shm meet. It must be comparable.
	// Other providers ignore it.
	Venue Venue
}

// A Venue is the socket of one shm listener, which its owner has put where dialers in
// other network namespaces can reach it. Whoever reaches it is admitted, whatever its
// user. The addresses are then only labels. The listener's needs a port, and no other
// listener that the dialer meets may have it.
type Venue interface {
	// Socket returns a non-blocking Unix socket of type SOCK_SEQPACKET, which the
	// provider closes: one that listens for Listen, and a connected one for Resolve.
	Socket() (fd int, err error)
}

// A Listener yields connection requests. It outlives the removal of a device,
// and serves the device again when it returns.
type Listener interface {
	// Accept waits for a request, which the caller answers with
	// [Endpoint.Accept] or [Endpoint.Reject] and must close. Its only error is
	// net.ErrClosed.
	Accept() (Endpoint, error)
	// Addr is the bound address, with the port that was picked.
	Addr() netip.AddrPort
	// Close rejects waiting requests and frees the port. Endpoints that Accept
	// returned live on.
	Close() error
}

// An Endpoint is one end of a connection, made or about to be.
type Endpoint interface {
	// Device is the device that the connection runs on. Endpoints on one device
	// return the same value, and each retains it until Close.
	Device() Device
	// Port is the device's port, counted from 1.
	Port() int
	// LocalAddr and RemoteAddr mirror the peer's. IPv4 is never mapped to IPv6.
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	// PrivateData is what the request carried, on an endpoint from a Listener.
	PrivateData() []byte

	// CreateQP makes the endpoint's one queue pair. Receives may be posted to
	// it at once. Sends may be posted once Connect has returned or, on the
	// accepting end, once a receive has completed: on iWARP the dialer must
	// speak first.
	CreateQP(pd PD, cfg QPConfig) (QP, error)

	// Connect sends the request, waits for the answer and returns its private
	// data. A refusal is a *RejectError. A peer that goes away half-way gives
	// an error that matches ECONNREFUSED or ECONNRESET.
	Connect(ctx context.Context, params ConnParams) ([]byte, error)
	// Accept answers a request and does not wait: EventEstablished follows,
	// perhaps after the first receive completions.
	Accept(params ConnParams) error
	// Reject refuses a request.
	Reject(privateData []byte) error
	// Disconnect ends the connection without waiting. Sends that have not
	// completed may be lost. The peer gets EventDisconnected.
	Disconnect() error
	// Close frees the endpoint. It rejects an unanswered request and
	// disconnects a connection. It may block for a moment.
	Close() error
}

// ConnParams are the terms of a connection.
type ConnParams struct {
	// PrivateData goes to the peer. At most MaxPrivateData bytes.
	PrivateData []byte
	// Retry is how often a packet is sent again before StatusRetryExceeded,
	// from 0 to 6. The dialer's value holds for both ends.
	Retry uint8
	// RNRRetry is how often the peer sends again when this end has no receive
	// posted, from 0 to EndlessRNRRetry.
	RNRRetry uint8
	// RNRDelay is how long the peer waits between those attempts, rounded up to
	// what the device offers. Zero keeps the device's default of 655 ms.
	RNRDelay time.Duration
	// ResponderDepth and InitiatorDepth are how many READs and atomics may be
	// outstanding towards this end and from it. A provider may raise them.
	ResponderDepth, InitiatorDepth uint8
	// OnEvent hears EventEstablished (on the accepting end), EventDisconnected,
	// EventRejected, EventUnreachable, EventConnectError, EventAddrChange and
	// EventDeviceRemoved. Whatever the peer's completed sends delivered is in
	// the CQ before EventDisconnected. The peer's leaving flushes the QP only
	// on a device with [DeviceAttr.DisconnectFlushes].
	OnEvent func(Event)
}
