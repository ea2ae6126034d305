package rnet

import "github.com/rsock-go/rnet/internal/engine/wire"

// A listener on shm or RDMA tells the dialer why it refuses. The dial's error,
// or on network "tcp" its [FallbackReason], then matches one of these as well
// as ECONNREFUSED.
var (
	// ErrBacklogFull means that [ListenConfig.Backlog] is used up.
	ErrBacklogFull error = wire.RefusedBacklog
	// ErrNotAdmitted means that [ListenConfig.Admit] returned false.
	ErrNotAdmitted error = wire.RefusedFilter
	// ErrListenerExhausted means that the listener is out of memory,
	// descriptors or queue pairs.
	ErrListenerExhausted error = wire.RefusedResources
	// ErrListenerOnTCP means that a dial on network "shm" or "rdma" reached a
	// listener on network "tcp".
	ErrListenerOnTCP error = wire.RefusedNoOffer
	// ErrListenerNotOnTCP means the reverse.
	ErrListenerNotOnTCP error = wire.RefusedOffer
)

// A VersionError says that the listener speaks no version of the protocol that this
// end does, and names those of both. It is the cause of a failed dial on "shm" or
// "rdma", and of a [FallbackReason] on network "tcp".
type VersionError = wire.VersionError
