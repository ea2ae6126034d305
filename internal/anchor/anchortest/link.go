package anchortest

import (
	"math/rand/v2"
	"sync"
	"syscall"
	"time"
)

// A LinkConfig describes a simulated TCP connection.
type LinkConfig struct {
	Seed uint64
	// MaxDelay bounds the random delay of each segment and each event.
	MaxDelay time.Duration
	// Each of the four buffers has a random size from MinBuffer to twice that.
	MinBuffer int
}

// A Link is a simulated TCP connection, which behaves as Linux's does.
type Link struct {
	Ends [2]*Socket

	// mu guards the rest, and both sockets.
	mu       sync.Mutex
	random   *rand.Rand
	maxDelay time.Duration
	outages  int
	dead     bool
}

// A segment is a reset, or else an acknowledgement that may bring data or a FIN.
type segment struct {
	due        time.Time
	data       []byte
	fin, reset bool
	// acknowledged and limit are sequence numbers, of which a FIN takes one.
	acknowledged, limit int
}

// NewLink returns a connection that is established.
func NewLink(cfg LinkConfig) *Link {
	l := &Link{random: rand.New(rand.NewPCG(cfg.Seed, 0)), maxDelay: cfg.MaxDelay}
	size := func() int { return cfg.MinBuffer + l.random.IntN(cfg.MinBuffer) }
	for i := range l.Ends {
		l.Ends[i] = &Socket{link: l, port: 1000 + i, linger: -1, sendBuffer: size(), receiveBuffer: size()}
	}
	for i, s := range l.Ends {
		s.peer = l.Ends[1-i]
		s.limit = s.peer.receiveBuffer
	}
	return l
}

// Hold starts an outage, which keeps every segment until release is called.
func (l *Link) Hold() (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outages++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.outages--
		for _, s := range l.Ends {
			l.deliverLater(s)
		}
	}
}

// Kill loses every segment from now on. One end learns of it, as errno.
func (l *Link) Kill(end int, errno syscall.Errno) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dead = true
	l.Ends[end].abort(errno)
}

func (l *Link) delay() time.Duration { return time.Duration(l.random.Int64N(int64(l.maxDelay) + 1)) }

// after makes no timer that is due at once. In a bubble Go runs that on its caller's
// thread, and two at a time crash the race detector (go.dev/issue/78156).
func after(delay time.Duration, run func()) {
	if delay <= 0 {
		go run()
	} else {
		time.AfterFunc(delay, run)
	}
}

func (l *Link) send(to *Socket, seg segment) {
	seg.due = time.Now().Add(l.delay())
	to.inFlight = append(to.inFlight, seg)
	l.deliverLater(to)
}

// deliverLater keeps a socket's segments in order.
func (l *Link) deliverLater(to *Socket) {
	if to.delivering || len(to.inFlight) == 0 || l.outages > 0 || l.dead {
		return
	}
	to.delivering = true
	after(time.Until(to.inFlight[0].due), func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for len(to.inFlight) > 0 && l.outages == 0 && !l.dead && time.Until(to.inFlight[0].due) <= 0 {
			seg := to.inFlight[0]
			to.inFlight = to.inFlight[1:]
			to.receive(seg)
		}
		to.delivering = false
		l.deliverLater(to)
	})
}
