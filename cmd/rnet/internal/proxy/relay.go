package proxy

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

// deliveryTimeout is how long the bytes of an end that has stopped reading may
// wait for the other end to take them.
const deliveryTimeout = 10 * time.Second

// relay copies both ways and closes both connections. EOF goes on as a
// half-close, and a failure as a reset.
func relay(ctx context.Context, a, b *endpoint.Stream, finish func(*endpoint.Stream) error) (aToB, bToA int64, err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	resetBoth := sync.OnceFunc(func() { a.Reset(); b.Reset() })
	defer context.AfterFunc(ctx, resetBoth)()

	endpoint.Join(a, b)
	var undelivered [2]error
	var other sync.WaitGroup
	other.Go(func() { bToA, undelivered[0] = pump(a, b, fail) })
	aToB, undelivered[1] = pump(b, a, fail)
	other.Wait()
	if err := context.Cause(ctx); err != nil {
		resetBoth()
		return aToB, bToA, err
	}
	return aToB, bToA, cmp.Or(undelivered[0], undelivered[1], finish(a), finish(b))
}

// pump copies one way. A failed read ends the relay at once. A failed write is
// only returned, because dst may have answered before it left, and the other
// pump is still to deliver that.
func pump(dst, src *endpoint.Stream, fail context.CancelCauseFunc) (copied int64, undelivered error) {
	copied, err, undelivered := dst.Copy()
	if undelivered != nil {
		src.LimitWrites(deliveryTimeout)
		err = undelivered
	}
	if err == nil {
		_ = dst.CloseWrite() // if dst is gone, reading from it says so
	} else if !errors.Is(undelivered, syscall.EPIPE) && !errors.Is(undelivered, syscall.ECONNRESET) {
		fail(err)
	}
	return copied, undelivered
}
