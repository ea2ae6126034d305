package negotiate

import (
	"context"
	"errors"
	"net"
	"os"
	"time"
)

// timeoutError and canceledError read and match as the unexported errors into
// which package net turns those of a context.
type (
	timeoutError  struct{}
	canceledError struct{}
)

func (timeoutError) Error() string   { return "i/o timeout" }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }
func (timeoutError) Is(target error) bool {
	return target == context.DeadlineExceeded || target == os.ErrDeadlineExceeded
}

func (canceledError) Error() string        { return "operation was canceled" }
func (canceledError) Is(target error) bool { return target == context.Canceled }

// contextError returns nil while ctx lasts. A socket's deadline can pass before
// the context's own timer has run, so it reads the clock too.
func contextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return canceledError{}
	}
	if deadline, ok := ctx.Deadline(); ctx.Err() != nil || ok && !time.Now().Before(deadline) {
		return timeoutError{}
	}
	return nil
}

func isTimeout(err error) bool {
	var netErr net.Error
	return errors.Is(err, context.DeadlineExceeded) || errors.As(err, &netErr) && netErr.Timeout()
}

// bare strips the *net.OpError from err, for a caller that adds its own.
func bare(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost layer is meant
		return op.Err
	}
	return err
}
