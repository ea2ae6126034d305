package negotiate

import (
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/rsock"
)

// An environment is the variables that are read once.
type environment struct {
	shmUsers                 []int
	shmDir                   string
	memoryLimit, unreadLimit int64
	device                   settings.Adapter
	fabric                   settings.FabricMap
	// malformed holds, for each transport, the error of a variable that it needs.
	malformed [transportCount]error
}

func readEnvironment() *environment {
	env := new(environment)
	var errUsers, errMemory, errUnread, errDevice, errFabric error
	env.shmUsers, errUsers = settings.SHMUsers.Read()
	env.shmDir, _ = settings.SHMDir.Read() // any text is a path
	env.memoryLimit, errMemory = settings.MemoryLimit.Read()
	env.unreadLimit, errUnread = settings.UnreadLimit.Read()
	env.device, errDevice = settings.Device.Read()
	env.fabric, errFabric = settings.Fabric.Read()
	level, errLog := settings.Log.Read()
	if settings.Log.IsSet() && errLog == nil && level != settings.LogOff {
		logging.Suggest(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})).With("from", "rnet"))
	}
	if runtime.GOOS == "linux" { // elsewhere neither transport exists
		env.malformed[SHM] = cmp.Or(errUsers, errUnread, errLog)
		env.malformed[RDMA] = cmp.Or(errMemory, errUnread, errLog, errDevice, errFabric)
	}
	return env
}

// complete gives o what the variables say and the program does not.
func (env *environment) complete(o *Options) {
	if path := &o.Stream.Path; path.Device == "" {
		path.Device, path.Port = env.device.Name, cmp.Or(path.Port, env.device.Port)
	}
	if o.ShmDir == "" {
		o.ShmDir = env.shmDir
	} else if absolute, err := filepath.Abs(o.ShmDir); err == nil {
		o.ShmDir = absolute // the program may change its working directory
	}
	if o.FabricAddr == nil && len(env.fabric) > 0 {
		o.FabricAddr = env.fabric.Addr
	}
}

func (env *environment) newHost() *Host {
	h := newHost(
		func() (ibv.Provider, error) {
			return shm.New(shm.Config{Users: env.shmUsers, ReceiveMemory: shmReceiveMemory, SpareReceiveMemory: shmSpareMemory})
		},
		func() (ibv.Provider, error) { return rdmacore.New() },
		rsock.StackConfig{UnreadLimit: env.unreadLimit},
	)
	h.stacks[RDMA].cfg.MemoryLimit = env.memoryLimit
	// A peer fills its window with pages before this end can count them, and they move to the heap if the link is shed.
	h.stacks[SHM].cfg.UnreadLimit = cmp.Or(env.unreadLimit, min(ration.Memory.Share(), buffers.DefaultUnreadLimit))
	return h
}

var (
	processEnvironment = sync.OnceValue(readEnvironment)
	processHost        atomic.Pointer[Host]
)

// Default returns the process's host.
func Default() *Host {
	if processHost.Load() == nil {
		processHost.CompareAndSwap(nil, processEnvironment().newHost().withBeacon())
	}
	return processHost.Load()
}

// SetDefault replaces the process's host, for the tests of programs that reach
// this package only through rnet.
func SetDefault(h *Host) { processHost.Store(h) }

// A link's first memory serves two connections at full speed, and with the spare it has
// the 1,024 buffers that the engine can use.
const shmReceiveMemory, shmSpareMemory = 20 << 20, 49 << 20
