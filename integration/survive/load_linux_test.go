package survive

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rsock-go/rnet"
)

// rest comes between a load's exchanges. It leaves an emulated CPU time for the faults.
const rest = 50 * time.Millisecond

// A load is one client of a protocol, on one connection.
type load struct {
	*traffic
	name, address string
	// seed is that of the exchange under way, and closers are the client's own.
	seed    uint64
	closers []func()

	mu        sync.Mutex
	exchanges int
	// began is when the exchange under way did, or zero. longest is the most that one has taken.
	began   time.Time
	longest time.Duration
	err     error
}

// dial keeps the default NegotiationTimeout, without its shorter wait for a new host.
func (l *load) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := (&rnet.Dialer{FabricAddr: fabricAddr, Timeout: patience, NegotiationTimeout: 2 * time.Second}).DialContext(ctx, "tcp", address)
	l.add(l.name, conn)
	return conn, err
}

func (l *load) closeLater(closer func()) { l.closers = append(l.closers, closer) }

// next counts the exchange that has ended, and reports whether to make another.
func (l *load) next() bool {
	l.mu.Lock()
	if !l.began.IsZero() {
		l.exchanges++
		l.longest, l.began = max(l.longest, time.Since(l.began)), time.Time{}
	}
	l.mu.Unlock()
	select {
	case <-l.stopping:
		return false
	case <-time.After(rest):
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.seed++
	l.began = time.Now()
	return true
}

func (l *load) end(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = err
}

func (l *load) progress() (exchanges int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.exchanges, l.err
}

// takePause returns the longest that an exchange has taken since the last call.
func (l *load) takePause() (pause time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if pause, l.longest = l.longest, 0; !l.began.IsZero() {
		pause = max(pause, time.Since(l.began))
	}
	return pause
}

func compare(want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	same := 0
	for same < min(len(want), len(got)) && want[same] == got[same] {
		same++
	}
	return fmt.Errorf("WRONG BYTES: got %d and wanted %d, of which the first %d agree", len(got), len(want), same)
}
