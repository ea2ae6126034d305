package anchor

import (
	"sync"
	"time"
)

// pumpPeriod is how often a stand-in is served while a RawConn's function blocks on it.
const pumpPeriod = 2 * time.Millisecond

// A standIn is a socket pair that shows a RawConn's function one connection's stream.
// The function gets the outer end.
type standIn struct {
	outer, inner int
	// spent says that it has shown an end, and can serve no other call.
	spent bool
}

// takeStandIn empties slot, or makes a new one.
func takeStandIn(slot **standIn) (s *standIn, err error) {
	if s, *slot = *slot, nil; s == nil {
		return newStandIn()
	}
	return s, nil
}

func (c *Conn) keepStandIn(slot **standIn, s *standIn) {
	if s.spent || c.closing.closed {
		s.close()
	} else {
		*slot = s
	}
}

func (c *Conn) closeStandIns() {
	for _, s := range []*standIn{c.readStandIn, c.writeStandIn} {
		if s != nil {
			s.close()
		}
	}
	c.readStandIn, c.writeStandIn = nil, nil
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
