package shm

import (
	"runtime/debug"

	"github.com/rsock-go/rnet/ibv"
)

// gather copies a list, any of whose memory may be a mapping that faults. If it
// does not succeed, fault is the address to blame.
func gather(into []byte, list []ibv.SGE) (fault uintptr, ok bool) {
	was := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(was)
		if !ok {
			// Nothing but a fault can stop a copy.
			if err, located := recover().(interface{ Addr() uintptr }); located {
				fault = err.Addr()
			}
		}
	}()
	for i := range list {
		into = into[copy(into, list[i].Buf):]
	}
	return 0, true
}

// A move takes a message from its slot to an offset in the arena.
type move struct {
	from []byte
	to   int
	// completion is its place in the batch.
	completion int
}

// moveAll stops at a fault, and returns how many moves it has made. One guard for
// a batch is much cheaper than one for each.
func moveAll(into *region, moves []move) (moved int) {
	was := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(was)
		if moved < len(moves) {
			_ = recover() // nothing but a fault can stop a copy
		}
	}()
	for ; moved < len(moves); moved++ {
		m := &moves[moved]
		copy(into.upTo(m.to + len(m.from))[m.to:], m.from)
	}
	return moved
}

func containsAddress(memory []byte, place uintptr) bool {
	return place-address(memory) < uintptr(len(memory))
}
