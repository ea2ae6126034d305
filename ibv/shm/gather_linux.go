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

func containsAddress(memory []byte, place uintptr) bool {
	return place-address(memory) < uintptr(len(memory))
}
