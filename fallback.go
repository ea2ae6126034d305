package rnet

import (
	"errors"
	"net"

	"github.com/rsock-go/rnet/internal/negotiate"
)

// FallbackReason says why a connection of network "tcp" has only kernel TCP at
// this moment, as a [*FallbackError]: why it got no path, or what became of the last.
// It looks through wrappers as [TransportOf] does. It returns nil for a connection
// whose path works, and for one that this package did not make.
func FallbackReason(conn net.Conn) error {
	if why := negotiate.FallbackOf(conn); why != nil {
		return (*FallbackError)(why)
	}
	return nil
}

// A FallbackError says why a connection is on kernel TCP. It wraps one cause for
// each faster transport that was considered.
type FallbackError negotiate.Fallback

func (e *FallbackError) Error() string { return (*negotiate.Fallback)(e).Error() }

// Unwrap returns the causes, for errors.Is and errors.As.
func (e *FallbackError) Unwrap() []error { return (*negotiate.Fallback)(e).Unwrap() }

// Cause returns why t was not used, or nil if it was not considered.
func (e *FallbackError) Cause(t Transport) error {
	return (*negotiate.Fallback)(e).Cause(negotiate.Transport(t))
}

// Reason returns the class of the fallback. Where SHM and RDMA failed
// differently, it is that of the one that got further.
func (e *FallbackError) Reason() Reason { return Reason((*negotiate.Fallback)(e).Reason().String()) }

// exposeFallback lets errors.As find a *FallbackError in the error of a dial that
// was not allowed to fall back.
func exposeFallback(err error) error {
	op, isOp := errors.AsType[*net.OpError](err)
	if why, ok := errors.AsType[*negotiate.Fallback](err); ok && isOp {
		op.Err = &forbiddenFallbackError{op.Err, (*FallbackError)(why)}
	}
	return err
}

type forbiddenFallbackError struct {
	error
	why *FallbackError
}

func (e *forbiddenFallbackError) Unwrap() []error { return []error{e.error, e.why} }

// A Reason is the class of a fallback, spelled as in [Stats.Fallbacks] and the
// log. docs/transports.md says what to do about each. Later versions may add more.
type Reason string

// The reasons.
const (
	ReasonRestricted  Reason = "restricted"  // an option or a variable forbids the transport
	ReasonRemote      Reason = "remote"      // shm cannot reach another host
	ReasonUnavailable Reason = "unavailable" // this host lacks the library or the device
	ReasonNoRoute     Reason = "no_route"    // no adapter leads to the destination
	ReasonBrief       Reason = "brief"       // connections to the address are too brief to repay a path
	ReasonUnannounced Reason = "unannounced" // a listener's client made no offer
	ReasonRefused     Reason = "refused"     // nobody took the offer, or the listener speaks another version
	ReasonIPsec       Reason = "ipsec"       // IPsec protects TCP, and would not protect RDMA
	ReasonDenied      Reason = "denied"      // one end does not allow the other's user on shm
	ReasonUnanswered  Reason = "unanswered"  // the offer got no answer in time
	ReasonNoMemory    Reason = "no_memory"   // there was no memory for another connection
	ReasonUnproven    Reason = "unproven"    // whoever took the offer did not prove to be the TCP peer
	ReasonFaulty      Reason = "faulty"      // the path lost or changed a test transfer
	ReasonFailed      Reason = "failed"      // any other failure
)
