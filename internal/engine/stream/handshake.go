package stream

import (
	"context"
	"net"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/cpushare"
)

// A Setup is what a stream is made from.
type Setup struct {
	// Transport is the stack's name, such as "rdma" or "shm".
	Transport string
	Devices   *queuepair.Devices
	Unread    *buffers.Unread
	// These are as in rsock.Config.
	ReadBuffer, WriteBuffer int
	SpinTime                time.Duration
	KeepAlive               net.KeepAliveConfig
	// Tag travels with the dialer's request. At most wire.MaxTag bytes.
	Tag      []byte
	Preamble Preamble
}

// A Preamble is how many bytes at the start of each direction are not the
// program's. The counters leave them out.
type Preamble struct{ Sent, Received int }

// ExtendPreamble adds to the preamble, before the bytes that it adds can pass.
func (s *Stream) ExtendPreamble(more Preamble) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.counter.preamble += more.Sent
	s.in.counter.preamble += more.Received
}

// New builds a stream on endpoint. The caller must go on to Connect or Accept.
// After an error the endpoint is still the caller's.
func New(ctx context.Context, endpoint ibv.Endpoint, setup *Setup) (*Stream, error) {
	s := &Stream{transport: setup.Transport, started: time.Now(), closing: closing{linger: -1}}
	if len(setup.Tag) > 0 {
		s.tie = &tie{tag: setup.Tag, released: make(chan struct{})}
	}
	s.takeAddresses(endpoint)
	s.in.init(setup, &s.qp.Counts, s.evict)
	s.out.init(setup, &s.qp, &s.in.window, s.offerBuffer)
	s.keepAlive.configure(setup.KeepAlive)
	fire := s.checkTimers
	for _, t := range [...]*timer{&s.readDeadline.timer, &s.writeDeadline.timer, &s.peerTimeout.timer, &s.keepAlive.timer, &s.in.window.timer} {
		t.fire = fire
	}
	if err := s.qp.Create(ctx, setup.Devices, endpoint, &s.mu, s); err != nil {
		return nil, err
	}
	s.spin = progress.NewSpinPolicy(setup.SpinTime, s.qp.Attr(), cpushare.Process)
	return s, nil
}

func (s *Stream) takeAddresses(endpoint ibv.Endpoint) {
	s.Rename(Names{s.transport, net.TCPAddrFromAddrPort(endpoint.LocalAddr()), net.TCPAddrFromAddrPort(endpoint.RemoteAddr())})
}

// hello returns the terms that this end offers its peer.
func (s *Stream) hello(versions wire.Versions, tag []byte) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	window := int(s.in.window.Advertise(s.in.window.offer()))
	hello := wire.Hello{Versions: versions, Credits: s.qp.Credits(), Segment: s.qp.Sizes().Segment, Window: window, Tag: tag}
	if share := s.qp.Share(); share < hello.Credits {
		hello.Share, hello.Loose = share, s.qp.Grip() == wire.Loose
	}
	return hello.Marshal()
}

// agree takes the peer's terms, unless the queue pair has failed.
func (s *Stream) agree(peer wire.Hello) bool {
	if s.qp.State() != queuepair.Connecting {
		return false
	}
	s.in.pool = &s.qp.Pools().Recv
	s.out.agree(peer)
	return true
}

// Connect runs the dialer's handshake on the endpoint that New was given.
func (s *Stream) Connect(ctx context.Context, endpoint ibv.Endpoint) error {
	// Once the opening message is out, the peer may write and close at any time.
	// That is for Read to report.
	err := s.connect(ctx, endpoint)
	if cause := s.qp.EndSetup(err); err != nil {
		return cause
	}
	return nil
}

func (s *Stream) connect(ctx context.Context, endpoint ibv.Endpoint) error {
	reply, err := s.qp.Connect(ctx, s.hello(Versions, s.Tag()))
	if err != nil {
		return failure.OfRefusal(err, Versions)
	}
	peer, err := wire.ParseHello(reply, Versions)
	if err != nil {
		return &failure.ProtocolError{Err: err}
	}
	s.takeAddresses(endpoint)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.agree(peer) && s.qp.Establish() {
		s.out.restateShare()
		s.out.open()
		s.restartKeepAlive()
	}
	return s.qp.Cause().Err()
}

// A Backlog hears how an accepted handshake ends, by exactly one call. It is made
// with the stream's lock held.
type Backlog interface {
	// Opened may get a stream that is already ending: its dialer has written and closed.
	Opened(*Stream)
	Abandoned(*Stream)
}

// Accept answers a dialer, and gives it timeout to send its opening message. It
// does not wait for that.
func (s *Stream) Accept(peer wire.Hello, timeout time.Duration, backlog Backlog) {
	hello := s.hello(peer.Versions, nil)
	s.mu.Lock()
	s.backlog = backlog
	agreed := s.agree(peer)
	if agreed {
		s.qp.SetUrgent(true)
		s.peerTimeout.start(timeout)
	}
	s.mu.Unlock()

	var err error
	if agreed {
		err = s.qp.Accept(hello)
	}
	_ = s.qp.EndSetup(err) // the backlog hears of it
	s.qp.Poller().EnsureWatched()
}

// opened takes the dialer's opening message.
func (s *Stream) opened() {
	s.backlog.Opened(s)
	s.backlog = nil
	s.peerTimeout.stop()
	s.qp.SetUrgent(false)
	if s.qp.Establish() {
		s.out.restateShare()
		s.restartKeepAlive()
	}
}
