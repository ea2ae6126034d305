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

const (
	// A listener's backlog counts as empty once quietSteps in a row have brought no
	// connection. Under steady arrivals the listener closes after maxSteps.
	backlogStep          = 5 * time.Millisecond
	quietSteps, maxSteps = 10, 200

	// resetWait bounds the wait for relays that have been cut. One may be in a Close that lingers.
	resetWait = time.Second
)

// A Proxy forwards connections. Every exported field must be set.
type Proxy struct {
	Dial     func(context.Context) (rnet.Conn, error)
	MaxConns int
	// Drain is how long open connections get once the listener has closed.
	Drain time.Duration
	Log   *slog.Logger

	open, relays, refused, failedDials atomic.Int64
	draining                           atomic.Bool
}

// Serve forwards until stop ends, and then drains. The end of abort, which must
// end stop too, resets what is open. A drain that runs out of time is an error.
func (p *Proxy) Serve(stop, abort context.Context, ln net.Listener) error {
	abort, cut := context.WithCancel(abort)
	defer cut()
	accepting, closeListener := context.WithCancel(abort)
	defer closeListener()
	defer context.AfterFunc(stop, func() {
		p.draining.Store(true)
		p.awaitEmptyBacklog(accepting)
		closeListener()
	})()

	var running sync.WaitGroup
	err := endpoint.Accept(accepting, ln, p.Log, func(client rnet.Conn) {
		log := p.Log.With("client", client.RemoteAddr().String())
		if p.open.Load() >= int64(p.MaxConns) {
			p.refused.Add(1)
			endpoint.Reset(client)
			log.Warn("refused: too many connections", "limit", p.MaxConns)
			return
		}
		p.open.Add(1)
		p.relays.Add(1)
		running.Go(func() {
			defer p.open.Add(-1)
			if err := p.forward(abort, client, log); err != nil && abort.Err() == nil {
				log.Warn("connection failed", "error", err.Error())
			}
		})
	})
	p.draining.Store(true)
	if late := p.drain(abort, cut, &running); late > 0 && err == nil {
		return fmt.Errorf("connections reset because they outlasted the drain of %v: %d", p.Drain, late)
	}
	return err
}

// awaitEmptyBacklog precedes the listener's Close, which would reset the clients
// whose dials have succeeded and that wait for Accept. It counts in steps, so that
// a pause of the process cannot pass for quiet.
func (p *Proxy) awaitEmptyBacklog(ctx context.Context) {
	accepted := func() int64 { return p.relays.Load() + p.refused.Load() }
	for steps, quiet := 0, 0; steps < maxSteps && quiet < quietSteps && ctx.Err() == nil; steps++ {
		before := accepted()
		if time.Sleep(backlogStep); accepted() == before {
			quiet++
		} else {
			quiet = 0
		}
	}
}

// drain waits for the relays, and returns how many it had to cut for lack of time.
func (p *Proxy) drain(abort context.Context, cut func(), running *sync.WaitGroup) (late int64) {
	if abort.Err() == nil {
		p.Log.Info("draining", "open", p.open.Load(), "limit", p.Drain.String())
	}
	ended := make(chan struct{})
	go func() { running.Wait(); close(ended) }()
	select {
	case <-ended:
	case <-abort.Done():
	case <-time.After(p.Drain):
		late = p.open.Load()
		cut()
	}
	select {
	case <-ended:
	case <-time.After(resetWait):
	}
	return late
}

func (p *Proxy) forward(ctx context.Context, client rnet.Conn, log *slog.Logger) error {
	accepted := endpoint.NewStream(client)
	target, err := p.Dial(ctx)
	if err != nil {
		p.failedDials.Add(1)
		accepted.Reset()
		return err
	}
	log = log.With("from", rnet.TransportOf(client).String(), "to", rnet.TransportOf(target).String())
	if why := rnet.FallbackReason(target); why != nil {
		log = log.With("fallback", why.Error())
	}
	log.Debug("connected")
	up, down, err := relay(ctx, accepted, endpoint.NewStream(target), p.finish)
	log.Debug("closed", "sent", up, "received", down)
	return err
}

// finish leaves no bytes behind during a drain, after which only the kernel goes on delivering.
func (p *Proxy) finish(s *endpoint.Stream) error {
	if p.draining.Load() {
		return s.FinishBeforeExit()
	}
	return s.Finish()
}
