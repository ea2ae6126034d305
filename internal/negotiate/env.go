package negotiate

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/rsock"
)

func transportsFromEnv() ([]Transport, error) {
	names, err := settings.Transports.Read()
	transports := make([]Transport, len(names))
	for i, name := range names {
		transports[i] = Transport(slices.Index(transportNames[:], name)) // Read has checked it
	}
	return transports, settings.Transports.Blame(err)
}

// An environment is the variables that are read once.
type environment struct {
	shmUsers                 []int
	memoryLimit, unreadLimit int64
	// malformed holds, for each transport, the error of a variable that it needs.
	malformed [transportCount]error
}

func readEnvironment() *environment {
	env := new(environment)
	var errUsers, errMemory, errUnread error
	env.shmUsers, errUsers = settings.SHMUsers.Read()
	env.memoryLimit, errMemory = settings.MemoryLimit.Read()
	env.unreadLimit, errUnread = settings.UnreadLimit.Read()
	if runtime.GOOS == "linux" { // elsewhere neither transport exists
		errUnread = settings.UnreadLimit.Blame(errUnread)
		env.malformed[SHM] = cmp.Or(settings.SHMUsers.Blame(errUsers), errUnread)
		env.malformed[RDMA] = cmp.Or(settings.MemoryLimit.Blame(errMemory), errUnread)
	}
	return env
}

func (env *environment) newHost() *Host {
	h := newHost(
		func() (ibv.Provider, error) { return shm.New(shm.Config{Users: env.shmUsers}) },
		func() (ibv.Provider, error) { return rdmacore.New() },
		rsock.StackConfig{UnreadLimit: env.unreadLimit},
	)
	h.stacks[RDMA].cfg.MemoryLimit = env.memoryLimit
	return h
}

var (
	processEnvironment = sync.OnceValue(readEnvironment)
	processHost        atomic.Pointer[Host]
)

// Default returns the process's host.
func Default() *Host {
	if processHost.Load() == nil {
		processHost.CompareAndSwap(nil, processEnvironment().newHost())
	}
	return processHost.Load()
}

// SetDefault replaces the process's host, for the tests of programs that reach
// this package only through rnet.
func SetDefault(h *Host) { processHost.Store(h) }
