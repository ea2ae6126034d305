package beneath

import (
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/negotiate"
)

var (
	// anyDiverted says that the process has had a connection that is not the kernel's alone.
	anyDiverted atomic.Bool
	// exiting stops each goroutine whose call fails. Without rnet the process would
	// be gone by then, and the program would never have seen its sockets closed.
	exiting atomic.Bool
)

// BeforeExit does what the kernel does for the sockets of a process that exits.
func BeforeExit() {
	if !anyDiverted.Load() {
		return
	}
	exiting.Store(true)
	host := negotiate.Default()
	var flushes sync.WaitGroup
	for _, stack := range host.OpenStacks {
		for _, stream := range stack.Streams() {
			if stream.IsBare() {
				flushes.Go(func() { stream.Flush(anchor.ExitTimeout) })
			}
		}
	}
	host.Anchored().Flush()
	flushes.Wait()
}
