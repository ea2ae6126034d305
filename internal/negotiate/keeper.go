package negotiate

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// spreadDelay spares short connections a second path.
	spreadDelay = 100 * time.Millisecond
	// busyWindow is how recent its traffic must be for a connection to take an idle
	// one's place. A connection that wants a path waits longer than that to ask.
	busyWindow, wantDelay = 250 * time.Millisecond, 300 * time.Millisecond
	// On shm it takes a whole process's link, and must also have made a call in each busyPace.
	busyPace = 25 * time.Millisecond
	// Attempts are spread over a jitter that grows with the connections that wait.
	minJitter, jitterPerConn, maxJitter = 50 * time.Millisecond, 2 * time.Millisecond, 1500 * time.Millisecond
)

// A keeper finds a dialed connection a new path when it needs one, or a pair of
// ports with less load. It has a timer or a goroutine only then.
type keeper struct {
	route
	conn *anchor.Conn

	mu sync.Mutex
	// pending says that the timer runs, or an attempt, whose end cancel brings about.
	pending, closed bool
	timer           *time.Timer
	cancel          context.CancelFunc
	// current is the pair of the connection's path on RDMA, or zero. blamed says
	// that its stall has been held against it. The path may yet recover.
	current           pair
	blamed, spreading bool
	// traffic is when bytes last took the anchor for want of a path.
	traffic time.Time
	// calls counts such traffic since the last attempt, from firstCall on.
	calls     int64
	firstCall time.Time
	retries   anchor.Backoff
}

func (a *attempt) newKeeper(g *greeting) *keeper {
	// Pending until start, since the connection may call at once.
	return &keeper{route: a.routeTo(g), pending: true}
}

// start gives the keeper its connection, and the path that it began with if any.
func (k *keeper) start(conn *anchor.Conn, path *stream.Stream) {
	onPath := conn.OnPath()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.conn, k.pending = conn, false; path == nil {
		return
	}
	if onPath {
		k.moveTo(k.first)
	}
	if k.spreading = k.transport == RDMA && len(k.remotes) > 0; k.spreading || !onPath {
		k.schedule(spreadDelay)
	}
}

// startLate is start for a connection that was greeted after it was made. It tries for a path at once.
func (k *keeper) startLate(conn *anchor.Conn, g *greeting) {
	k.mu.Lock()
	k.conn, k.traffic = conn, time.Now()
	k.learn(g)
	k.mu.Unlock()
	k.host.waitingKeepers.Add(1)
	k.attempt()
}

func (k *keeper) moveTo(next pair) {
	if k.transport != RDMA || k.closed && next != (pair{}) {
		return
	}
	if k.current != (pair{}) {
		k.host.pairs.count(k.current, -1)
	}
	if k.current, k.blamed = next, false; next != (pair{}) {
		k.host.pairs.count(next, 1)
	}
}

func (k *keeper) PathEnded(failed bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if failed && k.current != (pair{}) && !k.blamed {
		k.host.pairs.noteFailure(k.current, time.Now())
	}
	if k.moveTo(pair{}); failed {
		k.traffic = time.Now() // so that even an idle connection tries once
		k.schedule(0)
	}
}

func (k *keeper) PathWanted() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.traffic = time.Now(); k.calls == 0 {
		k.firstCall = k.traffic
	}
	k.calls++
	k.schedule(wantDelay)
}

// wasBusy reports whether the connection may take an idle one's place, and starts the count anew.
func (k *keeper) wasBusy(now time.Time) bool {
	steady := k.calls >= int64(max(now.Sub(k.firstCall), wantDelay)/busyPace)
	k.calls = 0
	return now.Sub(k.traffic) < busyWindow && (steady || k.transport != SHM)
}

func (k *keeper) Closed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.moveTo(pair{})
	if k.closed = true; k.cancel != nil {
		k.cancel()
	} else if k.timer != nil && k.timer.Stop() {
		k.host.waitingKeepers.Add(-1)
	}
}

func (k *keeper) schedule(delay time.Duration) {
	if k.pending || k.closed || k.door == 0 {
		return
	}
	k.pending = true
	jitter := min(minJitter+time.Duration(k.host.waitingKeepers.Add(1))*jitterPerConn, maxJitter)
	k.timer = time.AfterFunc(max(delay, time.Until(k.retries.Until()))+rand.N(jitter), k.attempt)
}

func (k *keeper) attempt() {
	k.host.waitingKeepers.Add(-1)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	began, needs := time.Now(), k.conn.NeedsPath()
	k.mu.Lock()
	current, stalled := k.current, needs && k.current != (pair{})
	if stalled && !k.blamed {
		k.host.pairs.noteFailure(current, began)
	}
	if k.blamed = stalled; stalled {
		current = pair{}
	}
	k.cancel, k.spreading = cancel, k.spreading && current != (pair{})
	wanted, busy := !k.closed && (needs || k.spreading), k.wasBusy(began)
	k.mu.Unlock()

	var joined pair
	var wait time.Duration
	var err error
	if wanted && !needs {
		if endTurn, ok := k.host.pairs.takeTurn(time.Now()); ok {
			defer endTurn()
		} else {
			wanted, wait = false, trialWait
		}
	}
	if wanted {
		joined, wait, err = k.findPath(ctx, k.conn, current, busy)
	}
	if err != nil && needs {
		k.conn.SetWhy(err)
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	k.pending, k.cancel = false, nil
	switch {
	case wait > 0:
		k.schedule(wait)
	case errors.Is(err, errOtherNamespace):
		k.door = 0
	case err != nil:
		// A pair has its own backoff. One here would end with it, and leave the other pairs no turn.
		if k.transport != RDMA || !blamesPair(err) {
			k.retries.Fail(time.Now())
		}
		if k.traffic.After(began) || k.spreading && !lacksRoom(err) {
			k.schedule(0)
		}
	default:
		if k.spreading = false; joined.remote.IsValid() {
			k.moveTo(joined)
		}
		if k.traffic.After(began) { // the new path may have failed already
			k.schedule(wantDelay)
		}
	}
}
