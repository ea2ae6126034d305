package ibv

import (
	"errors"
	"fmt"
	"syscall"
)

var (
	// ErrUnavailable is matched by the errors of a provider that cannot work on
	// this host at all. Their text says what is missing.
	ErrUnavailable = errors.New("transport unavailable")
	// ErrNoRoute is matched when no device of the provider leads to an address.
	// Such errors also match ENETUNREACH or EHOSTUNREACH.
	ErrNoRoute = errors.New("no device routes to the address")
	// ErrTCPPorts is matched when [Path.AvoidTCPPorts] rules out the only
	// device that would serve. Such errors also match ErrNoRoute.
	ErrTCPPorts = errors.New("the adapter is iWARP, whose ports are TCP's own")
)

// A RejectError is a refused connection request. It matches ECONNREFUSED.
type RejectError struct {
	// PrivateData is what the peer gave to [Endpoint.Reject]. It is empty, or
	// all zeros, when nobody listened.
	PrivateData []byte
}

func (e *RejectError) Error() string { return syscall.ECONNREFUSED.Error() }

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

// A LimitError refuses something new for want of a resource. What is open goes
// on. It matches ENOBUFS.
type LimitError struct {
	// Limit names what ran out, and Remedy how to get more.
	Limit, Remedy string
	// LockedMemory says that a higher RLIMIT_MEMLOCK may help.
	LockedMemory bool
	// Err is the error of the call that was refused, if there was one.
	Err error
}

func (e *LimitError) Error() string {
	if e.Err != nil {
		return fmt.Sprintf("out of %s (%v): %s", e.Limit, e.Err, e.Remedy)
	}
	return fmt.Sprintf("out of %s: %s", e.Limit, e.Remedy)
}

func (e *LimitError) Unwrap() []error {
	if e.Err != nil {
		return []error{syscall.ENOBUFS, e.Err}
	}
	return []error{syscall.ENOBUFS}
}
