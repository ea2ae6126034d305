package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/rsock-go/rnet/ibv"
)

// The IDs of requests are bits, so that a lane can await both.
const (
	receiveID uint64 = 1 << iota
	sendID
)

// pollsPerYield is large because a yield wakes another thread.
const pollsPerYield = 1 << 16

// play makes the round trips. A stock peer may send up to one more on each QP,
// and does not wait for the answers.
func (p *player) play(ctx context.Context) error {
	unposted := p.iterations
	if p.isClient() {
		for _, l := range p.lanes[:min(p.qps, unposted)] {
			if err := l.post(); err != nil {
				return err
			}
			unposted--
		}
	}
	batch := make([]ibv.Completion, 2*p.qps)
	for sent, received := 0, 0; sent < p.iterations || received < p.iterations; {
		n, err := p.next(ctx, batch)
		if err != nil {
			return err
		}
		for i := range n {
			c := &batch[i]
			if c.Status != ibv.StatusSuccess {
				return fmt.Errorf("QP %#x failed after %d round trips: %w", c.QP, min(sent, received), c.Err())
			}
			if c.ID == sendID {
				sent++
			} else {
				received++
				if err := p.onReceive(c); err != nil {
					return err
				}
			}
			l := p.byQP[c.QP]
			if l.awaited &^= c.ID; l.awaited == 0 && unposted > 0 {
				if err := l.post(); err != nil {
					return err
				}
				unposted--
			}
		}
	}
	return nil
}

func (l *lane) post() error {
	l.awaited = sendID | receiveID
	_, err := l.qp.PostSend(l.send)
	return err
}

// next waits for at least one completion.
func (p *player) next(ctx context.Context, into []ibv.Completion) (int, error) {
	if p.events {
		return ibv.WaitCompletions(ctx, p.cq, into)
	}
	for {
		for range pollsPerYield {
			if n, err := p.cq.Poll(into); n > 0 || err != nil {
				return n, err
			}
			if p.emulated {
				yieldCore() // to the kernel thread that moves the packets
			}
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		runtime.Gosched()
	}
}

// onReceive refills the SRQ when the limit event has asked for it. The event
// may be late or unsupported, so it also does when each QP has one receive left.
func (p *player) onReceive(c *ibv.Completion) error {
	if int(c.Len) != p.size {
		return fmt.Errorf("the peer sent %d bytes, not %d: give both ends the same -s", c.Len, p.size)
	}
	if p.srq == nil {
		_, err := p.byQP[c.QP].qp.PostRecv(p.receives[:1])
		return err
	}
	p.consumed++
	switch {
	case p.limitReached.Load():
		p.limitReached.Store(false)
		p.limitEvents++
		return errors.Join(p.refill(), p.armLimit())
	case p.depth-p.consumed <= p.qps:
		return p.refill()
	}
	return nil
}

// onSRQEvent only leaves word, since a handler must not call the provider.
func (p *player) onSRQEvent(event ibv.Event) {
	if event.Type == ibv.EventSRQLimit {
		p.limitReached.Store(true)
	}
}

func (p *player) refill() error {
	n, err := p.srq.PostRecv(p.receives[:p.consumed])
	p.consumed -= n
	return err
}

// armLimit asks for the event when half the spare receives are gone.
func (p *player) armLimit() error {
	limit := (p.depth + p.qps) / 2
	if limit == p.qps {
		return nil
	}
	if err := p.srq.ArmLimit(limit); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}
