package rsock

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

var (
	// ErrBorrowed says that a direction already has a buffer out on loan.
	ErrBorrowed = errors.New("a borrowed buffer has not been returned")
	// ErrReturned says that a loan was ended before.
	ErrReturned = errors.New("the buffer was already returned")
)

// A ProtocolError ends a connection whose peer broke the protocol. It matches
// ECONNRESET and EPROTO.
type ProtocolError struct {
	// Err says what the peer did.
	Err error
}

func (e *ProtocolError) Error() string { return "protocol error: " + e.Err.Error() }

func (e *ProtocolError) Unwrap() []error { return []error{e.Err, syscall.ECONNRESET, syscall.EPROTO} }

// A LimitError refuses a new connection for want of a resource. Open ones go
// on. It matches ENOBUFS.
type LimitError = ibv.LimitError

const memoryRemedy = "raise RLIMIT_MEMLOCK (ulimit -l), and MemoryLimit or RNET_MEMORY_LIMIT if set"

// explainShortage names the limit behind a provider's bare errno.
func explainShortage(err error) error {
	switch {
	case errors.Is(err, syscall.ENOBUFS):
		return err
	case errors.Is(err, syscall.ENOMEM):
		return &LimitError{Limit: "device memory or queues", Remedy: memoryRemedy, Err: err}
	case errors.Is(err, syscall.EMFILE):
		return &LimitError{Limit: "file descriptors", Remedy: "raise RLIMIT_NOFILE (ulimit -n)", Err: err}
	}
	return err
}

// A causedError is the errno that TCP would give, with what really happened.
// It has no Timeout method, since whatever it ends stays ended.
type causedError struct {
	errno syscall.Errno
	cause error
}

func (e *causedError) Error() string { return fmt.Sprintf("%v: %v", e.errno, e.cause) }

func (e *causedError) Unwrap() []error { return []error{e.errno, e.cause} }

var (
	errAborted     = &causedError{syscall.ECONNABORTED, net.ErrClosed}
	errUndelivered = &causedError{syscall.ETIMEDOUT, errors.New("the peer has not acknowledged the last bytes written")}
)
