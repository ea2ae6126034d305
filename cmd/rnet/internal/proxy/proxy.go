// Package proxy joins each accepted connection to a dialed one.
package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

// A Proxy forwards connections. Every field must be set.
type Proxy struct {
	Dial     func(context.Context) (rnet.Conn, error)
	MaxConns int
	// Drain is how long open connections get once the listener has closed.
	Drain time.Duration
	Log   *slog.Logger
}

// Serve forwards until stop ends, and then drains. The end of abort, which must
// end stop too, resets what is open. A drain that runs out of time is an error.
func (p *Proxy) Serve(stop, abort context.Context, ln net.Listener) error {
	abort, cut := context.WithCancel(abort)
	defer cut()
	var open atomic.Int64
	var running sync.WaitGroup
	err := endpoint.Accept(stop, ln, p.Log, func(client rnet.Conn) {
		log := p.Log.With("client", client.RemoteAddr().String())
		if open.Load() >= int64(p.MaxConns) {
			endpoint.Reset(client)
			log.Warn("refused: too many connections", "limit", p.MaxConns)
			return
		}
		open.Add(1)
		running.Go(func() {
			defer open.Add(-1)
			if err := p.forward(abort, client, log); err != nil && abort.Err() == nil {
				log.Warn("connection failed", "error", err.Error())
			}
		})
	})

	if abort.Err() == nil {
		p.Log.Info("draining", "open", open.Load(), "limit", p.Drain.String())
	}
	var late atomic.Int64
	defer time.AfterFunc(p.Drain, func() { late.Store(open.Load()); cut() }).Stop()
	running.Wait()
	if n := late.Load(); n > 0 && err == nil {
		return fmt.Errorf("connections reset because they outlasted the drain of %v: %d", p.Drain, n)
	}
	return err
}

func (p *Proxy) forward(ctx context.Context, client rnet.Conn, log *slog.Logger) error {
	accepted := endpoint.NewStream(client)
	target, err := p.Dial(ctx)
	if err != nil {
		accepted.Reset()
		return err
	}
	log = log.With("from", rnet.TransportOf(client).String(), "to", rnet.TransportOf(target).String())
	if why := rnet.FallbackReason(target); why != nil {
		log = log.With("fallback", why.Error())
	}
	log.Debug("connected")
	up, down, err := relay(ctx, accepted, endpoint.NewStream(target))
	log.Debug("closed", "sent", up, "received", down)
	return err
}
