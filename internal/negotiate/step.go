package negotiate

import (
	"cmp"
	"context"
	"time"
)

// ownPause is how far a wait must overrun to show that this process, and not
// the peer, was stopped.
const ownPause = time.Second

// wait is the length of one wait. It leaves half of the caller's time for
// falling back.
func (o *offer) wait(ctx context.Context) time.Duration {
	wait := cmp.Or(o.NegotiationTimeout, defaultNegotiationTimeout)
	if deadline, ok := ctx.Deadline(); ok && o.excluded[TCP] == nil {
		wait = min(wait, time.Until(deadline)/2)
	}
	return wait
}

// A step is one bounded wait.
type step struct {
	context.Context
	cancel context.CancelFunc
	length time.Duration
}

func (o *offer) step(ctx context.Context) step {
	s := step{length: o.wait(ctx)}
	s.Context, s.cancel = context.WithTimeout(ctx, s.length)
	return s
}

// spent returns how long the peer has left a failed step waiting, or zero if
// something else ended it.
func (s step) spent(err error) time.Duration {
	if deadline, _ := s.Deadline(); !isTimeout(err) || time.Since(deadline) > ownPause {
		return 0
	}
	return max(s.length, 1)
}
