package ibv

import (
	"context"
	"errors"
)

// A BlockingCQ is a [CQ] with a cheaper wait for a goroutine that handles the
// completions itself.
type BlockingCQ interface {
	// Block is as [CQ.Wait], and counts as a call of it. While completions follow
	// each other closely it may sleep in the kernel, for a few milliseconds at most.
	// A goroutine that the caller has just woken then starts later, on another thread.
	Block() error
}

// WaitCompletions moves at least one completion to into and returns how many,
// sleeping while there are none. It gives up with ctx's error when ctx is done.
// It counts as a call of cq's Poll, Arm and Wait, so cq must stay open until it
// returns: stop it through ctx. A completion that it does not return stays queued.
func WaitCompletions(ctx context.Context, cq CQ, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, errors.New("ibv: no room for a completion")
	}
	for {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if err := cq.Arm(); err != nil {
			return 0, err
		}
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if err := sleep(ctx, cq); err != nil {
			return 0, err
		}
	}
}

func wait(cq CQ) error {
	if blocking, ok := cq.(BlockingCQ); ok {
		return blocking.Block()
	}
	return cq.Wait()
}

func sleep(ctx context.Context, cq CQ) error {
	if ctx.Done() == nil {
		return wait(cq)
	}
	woken := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		cq.Wake()
		close(woken)
	})
	err := wait(cq)
	if !stop() {
		<-woken // or Wake could overlap the caller's Close
	}
	return err
}
