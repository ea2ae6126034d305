package negotiate

import (
	"cmp"
	"context"
	"time"
)

// ownPause is how far a wait must overrun to show that this process, and not
// the peer, was stopped.
const ownPause = time.Second

// waitLimit is the length of one wait. It leaves half of the caller's time for
// falling back.
func (a *attempt) waitLimit(ctx context.Context) time.Duration {
	wait := cmp.Or(a.NegotiationTimeout, defaultNegotiationTimeout)
	if deadline, ok := ctx.Deadline(); ok && a.excluded[TCP] == nil {
		wait = min(wait, time.Until(deadline)/2)
	}
	return wait
}

// A boundedWait is the context of one wait for the peer.
type boundedWait struct {
	context.Context
	cancel context.CancelFunc
	length time.Duration
}

func (a *attempt) startWait(ctx context.Context) boundedWait {
	w := boundedWait{length: a.waitLimit(ctx)}
	w.Context, w.cancel = context.WithTimeout(ctx, w.length)
	return w
}

// waitedInVain returns how long the peer has left a failed call waiting, or zero if
// something else ended it.
func (w boundedWait) waitedInVain(err error) time.Duration {
	if deadline, _ := w.Deadline(); !isTimeout(err) || time.Since(deadline) > ownPause {
		return 0
	}
	return max(w.length, 1)
}
