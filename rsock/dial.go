package rsock

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// Dial connects to a listener. It returns once the peer's stack has agreed,
// without waiting for Accept. ctx covers only the set-up.
//
// The error is the bare cause, for the caller to put in a *net.OpError with the
// names that it knows.
func (s *Stack) Dial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (*Conn, error) {
	connect, err := s.PrepareDial(ctx, dst, cfg)
	if err != nil {
		return nil, err
	}
	return connect(ctx)
}

// PrepareDial is [Stack.Dial] in two steps, for a caller that times the peer. It
// finds the route and sets up this end. connect sends the request and waits for
// the answer. It must be called once, from any goroutine.
func (s *Stack) PrepareDial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (connect func(context.Context) (*Conn, error), err error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if len(cfg.Tag) > MaxTag {
		return nil, fmt.Errorf("field Tag has %d bytes, over the limit of %d", len(cfg.Tag), MaxTag)
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	endpoint, err := s.provider.Resolve(ctx, dst, ibv.DialOptions{Source: cfg.Source, Path: cfg.path()})
	if err != nil {
		return nil, explainDialError(err)
	}
	c, err := s.newConn(ctx, endpoint, cfg.Config, bytes.Clone(cfg.Tag))
	if err != nil {
		_ = endpoint.Close()
		return nil, err
	}
	return func(ctx context.Context) (*Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		c.interruptOnFailure(cancel)
		// Once the opening message is out, the peer may write and close at any
		// time. That is for Read to report.
		err := c.connect(ctx)
		if cause := c.endSetup(err); err != nil {
			return nil, cause
		}
		return c.handOver(), nil
	}, nil
}

func (c *stream) connect(ctx context.Context) error {
	reply, err := c.endpoint.Connect(ctx, c.terms(wire.Supported, c.tag))
	if err != nil {
		return explainDialError(err)
	}
	peer, err := wire.ParseHello(reply)
	if err != nil {
		return &ProtocolError{err}
	}
	c.takeAddresses()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.agree(peer, phaseOpen); c.phase == phaseOpen {
		c.sendControl(wire.Open, credits.Data, false)
		c.scheduleKeepAlive()
	}
	return c.cause
}

// explainDialError adds the listener's reason to a refusal.
func explainDialError(err error) error {
	if rejection, ok := errors.AsType[*ibv.RejectError](err); ok {
		if reason := wire.ParseRefusal(rejection.PrivateData); reason != nil {
			return &causedError{syscall.ECONNREFUSED, reason}
		}
	}
	return explainShortage(err)
}
