package anchor

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxIdleStandIns are kept for the next calls, while the process has an anchor.
	maxIdleStandIns = 8
	// pumpPeriod is how often a stand-in is served while a RawConn's function blocks on it.
	pumpPeriod = 2 * time.Millisecond
)

// A standIn is a socket pair that shows a RawConn's function the stream, for one call.
// The function gets the outer end.
type standIn struct {
	outer, inner int
	// spent says that it has shown an end, and can serve no other call.
	spent   bool
	showing atomic.Pointer[showing]
}

var standIns struct {
	sync.Mutex
	idle []*standIn
	// wanted says that idle ones are kept.
	wanted bool
	// all is replaced, and never changed.
	all atomic.Pointer[[]*standIn]
}

func takeStandIn() (*standIn, error) {
	standIns.Lock()
	defer standIns.Unlock()
	if last := len(standIns.idle) - 1; last >= 0 {
		s := standIns.idle[last]
		standIns.idle = standIns.idle[:last]
		return s, nil
	}
	s, err := newStandIn()
	if err == nil {
		standIns.all.Store(new(append(slices.Clone(allStandIns()), s)))
	}
	return s, err
}

func allStandIns() []*standIn {
	if all := standIns.all.Load(); all != nil {
		return *all
	}
	return nil
}

// showingOf returns the call whose function has fd, or nil.
func showingOf(fd int) *showing {
	for _, s := range allStandIns() {
		if s.outer == fd {
			return s.showing.Load()
		}
	}
	return nil
}

// release ends a call, and returns what its function has written.
func (s *standIn) release() (written []byte) {
	if !s.spent && !s.isClean() {
		written = s.written()
		s.discardUnread()
		s.spent = !s.isClean()
	} else if s.spent {
		written = s.written()
	}
	standIns.Lock()
	defer standIns.Unlock()
	if s.spent || !standIns.wanted || len(standIns.idle) == maxIdleStandIns {
		s.retire()
	} else {
		standIns.idle = append(standIns.idle, s)
	}
	return written
}

func (s *standIn) retire() {
	standIns.all.Store(new(slices.DeleteFunc(slices.Clone(allStandIns()), func(other *standIn) bool { return other == s })))
	s.close()
}

// keepStandIns says whether the process has an anchor.
func keepStandIns(wanted bool) {
	standIns.Lock()
	defer standIns.Unlock()
	for _, s := range standIns.idle {
		s.retire()
	}
	standIns.idle, standIns.wanted = nil, wanted
}

// pump calls serve from time to time, until stop has returned.
func pump(serve func()) (stop func()) {
	var mu sync.Mutex
	var timer *time.Timer
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(pumpPeriod, func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil {
			serve()
			timer.Reset(pumpPeriod)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		timer.Stop()
		timer = nil
	}
}
