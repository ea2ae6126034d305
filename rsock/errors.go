package rsock

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

var (
	// ErrBorrowed says that a direction already has a buffer out on loan.
	ErrBorrowed = loan.ErrBorrowed
	// ErrReturned says that a loan was ended before.
	ErrReturned = loan.ErrReturned
)

// A ProtocolError ends a connection whose peer broke the protocol. Its one field,
// Err error, says what the peer did. It matches ECONNRESET and EPROTO.
type ProtocolError = failure.ProtocolError

// A LimitError refuses a new connection for want of a resource. Open ones go
// on. It matches ENOBUFS.
type LimitError = ibv.LimitError
