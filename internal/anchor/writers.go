package anchor

import (
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

// A writersLock makes calls that write take turns. A short Write that the path
// takes at once needs no turn, so long as nobody else has one.
type writersLock struct {
	sync.Mutex
	// free is the path for such a Write, and nil while a holder is at work. The path
	// checks it under its own lock, so the Write comes before all that a holder sends.
	free atomic.Pointer[stream.Stream]
}

func (l *writersLock) Lock() {
	l.Mutex.Lock()
	l.shut()
}

func (l *writersLock) TryLock() bool {
	locked := l.Mutex.TryLock()
	if locked {
		l.shut()
	}
	return locked
}

func (l *writersLock) shut() {
	if l.free.Load() != nil {
		l.free.Store(nil)
	}
}

// makeSafe ends a Write that had no turn, and whose path took p as it was ending.
func (c *Conn) makeSafe(path *stream.Stream, p []byte) error {
	c.writers.Lock()
	defer c.writers.Unlock()
	_, err := path.WriteTied(nil)
	if err != nil {
		_, err = c.writeByRules(p, len(p), err)
	}
	return err
}
