package settings

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
)

// A Variable is an environment variable that the library reads.
type Variable[T any] struct {
	Name  string
	parse func(string) (T, error)
}

// The variables.
var (
	Transports  = Variable[[]string]{"RNET_TRANSPORTS", Words(OneOf("tcp", "shm", "rdma"))}
	SHMUsers    = Variable[[]int]{"RNET_SHM_USERS", Words(User)}
	SHMDir      = Variable[string]{"RNET_SHM_DIR", Folder}
	MemoryLimit = Variable[int64]{"RNET_MEMORY_LIMIT", Size}
	UnreadLimit = Variable[int64]{"RNET_UNREAD_LIMIT", Size}
	Device      = Variable[Adapter]{"RNET_DEVICE", ParseAdapter}
	Fabric      = Variable[FabricMap]{"RNET_FABRIC", ParseFabricMap}
	Log         = Variable[slog.Level]{"RNET_LOG", LogLevel}
)

// Names lists the variables.
var Names = []string{Transports.Name, SHMUsers.Name, SHMDir.Name, MemoryLimit.Name, UnreadLimit.Name, Device.Name, Fabric.Name, Log.Name}

// IsSet reports whether the variable holds more than spaces and quotes.
func (v Variable[T]) IsSet() bool { return strings.TrimFunc(os.Getenv(v.Name), isWrapping) != "" }

// Read returns the value, or zero if there is none. Its error is an [Error].
func (v Variable[T]) Read() (value T, err error) {
	if !v.IsSet() {
		return value, nil
	}
	if value, err = v.parse(os.Getenv(v.Name)); err != nil {
		err = v.Blame(fmt.Errorf("%s: %w", v.Name, err))
	}
	return value, err
}

// An Error is a failure that unsetting a variable would end.
type Error struct {
	Variable string
	error
}

func (e *Error) Unwrap() error { return e.error }

// Blame makes err an [Error] of v with the same text.
func (v Variable[T]) Blame(err error) error { return &Error{v.Name, err} }
