package failure

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

var (
	// ErrClosed ends a connection that this end has closed.
	ErrClosed = because(syscall.ECONNABORTED, net.ErrClosed)

	// ErrUndelivered is what Close returns when it stops waiting.
	ErrUndelivered = because(syscall.ETIMEDOUT, errors.New("the peer has not acknowledged the last bytes written"))
)

// A ProtocolError is rsock.ProtocolError.
type ProtocolError struct {
	// Err says what the peer did.
	Err error
}

func (e *ProtocolError) Error() string { return "protocol error: " + e.Err.Error() }

func (e *ProtocolError) Unwrap() []error { return []error{e.Err, syscall.ECONNRESET, syscall.EPROTO} }

// because returns the errno that TCP would give, with what really happened. It
// has no Timeout method, since whatever it ends stays ended.
func because(errno syscall.Errno, cause error) error { return fmt.Errorf("%w: %w", errno, cause) }

// OfRefusal adds the listener's reason, if it gave one, to the error of a dial.
func OfRefusal(err error, ours wire.Versions) error {
	if rejection, ok := errors.AsType[*ibv.RejectError](err); ok {
		if reason := wire.ParseRefusal(rejection.PrivateData, ours); reason != nil {
			return because(syscall.ECONNREFUSED, reason)
		}
	}
	return err
}

// A versionMismatch is the error of a provider that has a protocol of its own.
type versionMismatch interface {
	error
	Versions() (ourOldest, ourNewest, peersOldest, peersNewest uint8)
}

// OfSetup names the limit behind a provider's bare errno. A peer of another version
// is a refusal, whichever protocol has changed.
func OfSetup(err error) error {
	if mismatch, ok := errors.AsType[versionMismatch](err); ok {
		e := new(wire.VersionError)
		e.Ours.Min, e.Ours.Max, e.Peers.Min, e.Peers.Max = mismatch.Versions()
		return because(syscall.ECONNREFUSED, e)
	}
	switch {
	case errors.Is(err, syscall.ENOBUFS):
		return err
	case errors.Is(err, syscall.ENOMEM):
		return &ibv.LimitError{Limit: "device memory or queues", Remedy: sizing.MemoryRemedy, LockedMemory: true, Err: err}
	case errors.Is(err, syscall.EMFILE):
		return &ibv.LimitError{Limit: "file descriptors", Remedy: "raise RLIMIT_NOFILE (ulimit -n)", Err: err}
	}
	return err
}

// OfEvent returns the symptom that an event is.
func OfEvent(attr *ibv.DeviceAttr, e ibv.Event) error {
	if e.Type == ibv.EventDeviceRemoved && attr.SinglePeer {
		e.Type = ibv.EventDisconnected
	}
	return &ibv.EventError{Event: e}
}

// OfCompletion returns the symptom that a failed send or receive is.
func OfCompletion(attr *ibv.DeviceAttr, wc *ibv.Completion, send bool) error {
	switch {
	case !send && wc.Status == ibv.StatusLocalLength:
		return &ProtocolError{errors.Join(errors.New("message longer than the segment size"), wc.Err())}
	case send && wc.Status == attr.DisconnectStatus:
		return &ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected, Status: int(wc.Status)}}
	}
	return wc.Err()
}

// OfPost returns the symptom that a refused request is. Some devices refuse
// where others would flush, and an event then says why.
func OfPost(err error) error {
	if classOf(err) == flushed {
		return err
	}
	return because(syscall.ECONNABORTED, err)
}
