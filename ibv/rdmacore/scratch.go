//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A longer batch takes more than one call, and so more than one doorbell.
const (
	scratchRequests = 128
	scratchSGEs     = 256
	scratchJoined   = 4 * maxInline
)

// A scratch holds the C form of a batch of requests, outside the Go heap. Queues
// borrow one for the length of a call, so their number follows the cores and
// not the connections.
type scratch struct {
	busy  atomic.Bool
	sges  [scratchSGEs]abi.SGE
	sends [scratchRequests]abi.SendWR
	recvs [scratchRequests]abi.RecvWR
	// joined holds the inline messages that came in several pieces.
	joined [scratchJoined]byte
}

var scratches struct {
	sync.Mutex
	all  []scratch
	next atomic.Uint32
}

// mapScratch precedes the first queue. Pages that stay unused cost nothing.
func mapScratch() error {
	scratches.Lock()
	defer scratches.Unlock()
	if scratches.all != nil {
		return nil
	}
	count := max(32, 4*runtime.NumCPU())
	memory, err := mapMemory(count * int(unsafe.Sizeof(scratch{})))
	if err == nil {
		scratches.all = unsafe.Slice((*scratch)(unsafe.Pointer(&memory[0])), count)
	}
	return err
}

// A scratchHome is where a queue looks first, so that it keeps to warm memory
// and out of other queues' way.
type scratchHome int

func newScratchHome() scratchHome {
	return scratchHome(int(scratches.next.Add(1)) % len(scratches.all))
}

func (home scratchHome) borrow() *scratch {
	for i := int(home); ; {
		if s := &scratches.all[i]; s.busy.CompareAndSwap(false, true) {
			return s
		}
		if i = (i + 1) % len(scratches.all); i == int(home) {
			runtime.Gosched()
		}
	}
}

func (s *scratch) release() { s.busy.Store(false) }
