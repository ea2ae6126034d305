package anchortest

import (
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
)

// A Keeper is an [anchor.Keeper] that tries for a path after each failure, and
// while traffic wants one. It does nothing until Start.
type Keeper struct {
	// Delay comes before each attempt.
	Delay time.Duration

	// joining keeps attempts apart.
	joining chan struct{}

	mu   sync.Mutex
	conn *anchor.Conn
	join func()
	// timer is set until its attempt begins.
	timer  *time.Timer
	closed bool
}

// Start gives the keeper its connection, and the way to a path.
func (k *Keeper) Start(conn *anchor.Conn, join func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.conn, k.join, k.joining = conn, join, make(chan struct{}, 1)
}

// Replace tries for a path now, though the connection may have one.
func (k *Keeper) Replace() {
	k.joining <- struct{}{}
	k.join()
	<-k.joining
}

func (k *Keeper) PathEnded(failed bool) {
	if failed {
		k.PathWanted()
	}
}

func (k *Keeper) PathWanted() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.timer == nil && k.conn != nil && !k.closed {
		k.timer = time.AfterFunc(k.Delay, k.attempt)
	}
}

func (k *Keeper) attempt() {
	k.joining <- struct{}{}
	k.mu.Lock()
	k.timer = nil
	k.mu.Unlock()
	if k.conn.NeedsPath() {
		k.join()
	}
	<-k.joining
}

func (k *Keeper) Closed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed = true; k.timer != nil {
		k.timer.Stop()
	}
}
