package negotiate

import (
	"context"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

// headStart is how long a pair may take to answer before the next is tried beside it.
// A pair that drops everything then costs that, and not a timeout.
const headStart = 80 * time.Millisecond

// A runner is the attempt on one pair.
type runner struct {
	choice
	began  time.Time
	stream *stream.Stream
	err    error
}

// race dials the door over one pair after another while wanted holds, until one answers.
// All carry the same ticket, which the door passes once. The caller releases the winner's
// choice. Without a winner it returns the last error, since the pair that spent the ticket
// fails after those that were refused for it. With no pair to try it returns how long to wait.
func (r *route) race(ctx context.Context, current pair, busy bool, wanted func() bool) (winner runner, wait time.Duration, err error) {
	racing, stop := context.WithCancel(ctx)
	defer stop()
	var makeRoom func(context.Context) bool
	if busy {
		makeRoom = r.host.anchored.MakeRoom
	}
	var tried []pair
	ticket, ended, running, open := r.ticket(busy), make(chan runner), 0, true
	for {
		if open = open && racing.Err() == nil && wanted(); open {
			next := runner{began: time.Now()}
			rest := slices.DeleteFunc(r.candidates(), func(key pair) bool { return slices.Contains(tried, key) })
			if next.choice = r.host.pairs.choose(rest, current, next.began); next.try {
				go func(makeRoom func(context.Context) bool) {
					next.stream, next.err = r.dial(racing, next.pair, ticket, makeRoom)
					ended <- next
				}(makeRoom)
				tried, running, makeRoom = append(tried, next.pair), running+1, nil
			} else if len(tried) == 0 {
				wait = min(next.wait, addrsLifetime) // a port that comes up is one more to try
			}
		}
		if running == 0 {
			if winner.stream != nil {
				err = nil
			}
			return winner, wait, err
		}
		select {
		case <-time.After(headStart):
		case e := <-ended:
			if running--; e.stream != nil && winner.stream == nil && wanted() {
				winner = e
				stop()
			} else {
				err, open = e.err, open && blamesPair(e.err)
				r.noteLoss(ctx, e, winner)
			}
		}
	}
}

// noteLoss holds it against a pair that it has failed, or been overtaken.
func (r *route) noteLoss(ctx context.Context, loser, winner runner) {
	defer r.host.pairs.release(loser.choice)
	if loser.stream != nil {
		loser.stream.Reset()
	} else if ctx.Err() == nil && blamesPair(loser.err) && (winner.stream == nil || loser.began.Before(winner.began)) {
		r.host.pairs.noteFailure(loser.pair, loser.began) // or a timeout would add to the time to return
	}
}
