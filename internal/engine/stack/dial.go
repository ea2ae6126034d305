package stack

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// DialConfig is rsock.DialConfig, with more for the negotiation.
type DialConfig struct {
	Config
	Source netip.AddrPort
	// Tag travels with the request, for the listener to see. At most wire.MaxTag bytes.
	Tag      []byte
	Preamble stream.Preamble
	// MakeRoom, if set, is called when a limit is in the way, and reports whether to try again.
	// It gets the dial's context.
	MakeRoom func(context.Context) bool
	Optional *ibv.Optional
}

// Dial is rsock.Stack.Dial, but leaves the stream to the caller to hand over.
func (s *Stack) Dial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (*stream.Stream, error) {
	for tries := 1; ; tries++ {
		var path *stream.Stream
		connect, dev, err := s.prepareDial(ctx, dst, cfg)
		if err == nil {
			path, err = connect(ctx)
		}
		// A device can be shed until it has a connection. The next try makes another.
		if err == nil || tries == maxRoomTries || stream.WasShed(dev) == nil {
			return path, err
		}
	}
}

// PrepareDial is Dial in two steps, for a caller that times the peer. It finds
// the route and sets up this end. connect sends the request and waits for the
// answer. It must be called once, from any goroutine.
func (s *Stack) PrepareDial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (connect func(context.Context) (*stream.Stream, error), err error) {
	connect, _, err = s.prepareDial(ctx, dst, cfg)
	return connect, err
}

// prepareDial returns the device even after an error, if it has found one.
func (s *Stack) prepareDial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (func(context.Context) (*stream.Stream, error), ibv.Device, error) {
	if err := cfg.Validate(); err != nil {
		return nil, nil, err
	}
	if len(cfg.Tag) > wire.MaxTag {
		return nil, nil, fmt.Errorf("field Tag has %d bytes, over the limit of %d", len(cfg.Tag), wire.MaxTag)
	}
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	endpoint, err := s.provider.Resolve(ctx, dst, ibv.DialOptions{Source: cfg.Source, Path: cfg.path(), Optional: cfg.Optional})
	if err != nil {
		return nil, nil, failure.OfSetup(err)
	}
	dev := endpoint.Device()
	path, err := s.newStream(ctx, endpoint, &cfg.Config, bytes.Clone(cfg.Tag), cfg.Preamble, cfg.MakeRoom)
	if err != nil {
		_ = endpoint.Close()
		return nil, dev, err
	}
	return func(ctx context.Context) (*stream.Stream, error) {
		if err := path.Connect(ctx, endpoint); err != nil {
			return nil, err
		}
		return path, nil
	}, dev, nil
}
