// Package limit names what a provider has run out of.
package limit

import (
	"errors"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

// A Limit is something that can run out, and how to get more of it.
type Limit struct {
	Name, Remedy string
	// LockedMemory is as in ibv.LimitError.
	LockedMemory bool
}

// The limits on descriptors.
var (
	Descriptors = Limit{Name: "file descriptors", Remedy: "raise RLIMIT_NOFILE (ulimit -n)"}
	HostFiles   = Limit{Name: "open files on the host", Remedy: "raise fs.file-max"}
)

// Reached returns the *ibv.LimitError for a call that failed with err.
func (l Limit) Reached(err error) error {
	return &ibv.LimitError{Limit: l.Name, Remedy: l.Remedy, LockedMemory: l.LockedMemory, Err: err}
}

// Named reports whether err names a limit.
func Named(err error) bool { return errors.As(err, new(*ibv.LimitError)) }

// ExplainDescriptors names the limit behind a lack of descriptors, and leaves
// other errors alone.
func ExplainDescriptors(err error) error {
	switch {
	case err == nil || Named(err):
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ETOOMANYREFS):
		return Descriptors.Reached(err)
	case errors.Is(err, syscall.ENFILE):
		return HostFiles.Reached(err)
	}
	return err
}
