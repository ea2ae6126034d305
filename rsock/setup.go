package rsock

import (
	"context"
	"math"
	"net"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// newConn builds a connection on endpoint, with its receives posted. The caller
// goes on to endSetup. After an error the endpoint is still the caller's.
func (s *Stack) newConn(ctx context.Context, endpoint ibv.Endpoint, cfg Config, tag []byte) (*stream, error) {
	d, err := s.acquire(ctx, endpoint.Device())
	if err != nil {
		return nil, explainShortage(err)
	}
	c := &stream{
		device: d, endpoint: endpoint, serial: s.serial.Add(1), port: endpoint.Port(), peerHost: endpoint.RemoteAddr().Addr(),
		spinLimit: spinLimitFor(cfg.SpinTime), started: time.Now(), cancelSetup: func() {}, tag: tag,
	}
	c.takeAddresses()
	c.receiver.init(&s.unread, &cfg)
	c.sender.init(&cfg)
	c.linger = -1
	c.keepAlive.configure(cfg.keepAlive())

	if err := d.admit(c); err != nil {
		s.release(d)
		return nil, explainShortage(err)
	}
	if err := c.createQP(); err != nil {
		c.mu.Lock()
		c.phase = phaseEnded
		c.mu.Unlock()
		c.closeQP()
		c.leaveDevice()
		return nil, explainShortage(err)
	}
	return c, nil
}

func (c *stream) takeAddresses() {
	local, remote := c.endpoint.LocalAddr(), c.endpoint.RemoteAddr()
	c.names.Store(&names{c.device.network(), net.TCPAddrFromAddrPort(local), net.TCPAddrFromAddrPort(remote)})
}

func (c *stream) createQP() error {
	qp, err := c.device.createQP(c)
	if err != nil {
		return err
	}
	var buffers []*buffer
	maxShort, err := c.short.open(c.device, qp, c.reserved.queue)
	if err == nil {
		buffers, err = c.ownReceiveBuffers()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.qp, c.qpNum, c.maxShort = qp, qp.Num(), maxShort
	c.slots.Resize(c.reserved.queue.depth)
	c.poller.register(c)
	c.posted.Resize(len(buffers))
	for _, b := range buffers {
		c.queueReceive(b)
	}
	if err != nil {
		return err
	}
	return c.postReceives()
}

// ownReceiveBuffers takes the buffers of a connection without an SRQ.
func (c *stream) ownReceiveBuffers() (buffers []*buffer, err error) {
	pool, hand := &c.device.receives, 0
	for want := c.reserved.recvDepth; len(buffers) < want; {
		if buffers, err = pool.get(buffers, want-len(buffers), math.MaxInt); err != nil {
			victim := pool.nextHolder(&hand)
			if victim == nil {
				return buffers, err
			}
			victim.evict()
		}
	}
	return buffers, nil
}

// terms returns what this end offers its peer.
func (c *stream) terms(versions wire.Versions, tag []byte) ibv.ConnParams {
	c.mu.Lock()
	defer c.mu.Unlock()
	d := c.device
	hello := wire.Hello{
		Versions: versions, Credits: c.reserved.credits, Segment: d.size.segment,
		Window: int(c.recvWindow.Advertise(c.windowSize())), Tag: tag,
	}
	params := ibv.ConnParams{PrivateData: hello.Marshal(), Retry: transportRetries, OnEvent: c.onEvent}
	if d.shared != nil {
		params.RNRRetry, params.RNRDelay = ibv.EndlessRNRRetry, d.size.rnrDelayAmong(int(d.connCount.Load()))
	}
	return params
}

// agree takes the peer's terms and moves on to next. The caller holds c.mu.
func (c *stream) agree(peer wire.Hello, next phase) {
	if c.phase != phaseConnecting {
		return
	}
	c.phase = next
	c.credits.Init(c.reserved.credits, peer.Credits)
	c.peerCredits = peer.Credits
	c.maxPayload = c.device.size.payload(peer.Segment)
	c.maxShort = min(c.maxShort, c.maxPayload)
	_ = c.sendWindow.Extend(uint64(peer.Window)) // within the limit, as parsed
}

// interruptOnFailure has cancel called should the connection fail before endSetup.
func (c *stream) interruptOnFailure(cancel context.CancelFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cancelSetup = cancel; c.cause != nil && !vague(c.cause) {
		cancel()
	}
}

// endSetup lets the teardown run, and ends the connection if err is set. It
// returns why the connection has ended, if it has.
func (c *stream) endSetup(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.fail(err)
	}
	c.cancelSetup = nil
	if c.phase == phaseEnding {
		go c.tearDown()
	}
	return c.cause
}
