package simulation

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"time"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// hostCount leaves a pair of hosts that a fault on the third must not disturb.
const hostCount = 3

// A scenario is all that a seed decides.
type scenario struct {
	fabric ibvtest.Config
	// personality names the adapter that the fabric plays, if any.
	personality string
	hosts       [hostCount]hostPlan
	talks       []talkPlan
	faults      []fault
	// tight says that a budget may refuse a dial.
	tight bool
}

type hostPlan struct {
	stack rsock.StackConfig
	conn  rsock.Config
}

// A pattern is how the two ends of a connection take turns and finish.
type pattern string

const (
	// halfClose writes both ways at once, then CloseWrite, then reads to EOF.
	halfClose pattern = "half close"
	// exchange writes both ways at once, and closes without waiting for EOF.
	exchange pattern = "exchange"
	// oneWay has one end write and close at once, and the other read to EOF.
	oneWay pattern = "one way"
	// pingPong sends each message only when the one before has been answered.
	pingPong pattern = "ping-pong"
	// stoppedReader pauses one end's host. The other writes until it is held back
	// and closes, which must need nothing more from that host's process.
	stoppedReader pattern = "stopped reader"
)

// A talkPlan is the life of one connection. Its dialer is end 0.
type talkPlan struct {
	pattern pattern
	start   time.Duration
	// dialLimit, if set, cancels the dial.
	dialLimit time.Duration
	rounds    int
	// rest is the dialer's pause before each round of a ping-pong.
	rest time.Duration
	ends [2]endPlan
}

type endPlan struct {
	host int
	seed uint64
	// size is what the end writes, in each round.
	size              int
	maxWrite, maxRead int
	// stall delays the first read.
	stall                         time.Duration
	loans, deadlines, naps, nagle bool
	// cutAfter, if set, closes the connection under its blocked calls.
	cutAfter time.Duration
	reset    bool
}

func (p talkPlan) cut() bool { return p.ends[0].cutAfter > 0 || p.ends[1].cutAfter > 0 }

// tick is the scale of the scenario's own waits: about a round trip.
func (s *scenario) tick() time.Duration { return max(s.fabric.MaxDelay, 10*time.Microsecond) }

func (s *scenario) String() string {
	var b strings.Builder
	f := s.fabric
	fmt.Fprintf(&b, "fabric: %s iWARP %v, no SRQ %v, delay %v, inline %d, CQ %d, QPs %d, memlock %d\n",
		s.personality, f.IWARP, f.NoSRQ, f.MaxDelay, f.MaxInline, f.MaxCQEntries, f.MaxQP, f.Memlock)
	for i, h := range s.hosts {
		fmt.Fprintf(&b, "host %d: %+v, window %d, write buffer %d, spin %v, keepalive %v\n",
			i, h.stack, h.conn.ReadBuffer, h.conn.WriteBuffer, h.conn.SpinTime, h.conn.KeepAliveConfig.Idle)
	}
	for i, p := range s.talks {
		fmt.Fprintf(&b, "connection %d: %+v\n", i, p)
	}
	fmt.Fprintf(&b, "faults: %+v", s.faults)
	return b.String()
}

type dice struct{ *rand.Rand }

func newDice(seed, stream uint64) dice { return dice{rand.New(rand.NewPCG(seed, stream))} }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// upTo is from 1 to most, and as likely small as large.
func (d dice) upTo(most int) int { return 1 + d.IntN(most)>>(2*d.IntN(3)) }

func (d dice) wait(most time.Duration) time.Duration { return time.Duration(d.upTo(int(most))) }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func newScenario(seed uint64) *scenario {
	d := newDice(seed, 1)
	s := &scenario{tight: d.oneIn(2)}
	s.fabric = ibvtest.Config{
		Seed: seed, IWARP: seed%3 == 2, NoSRQ: seed%3 == 1,
		MaxDelay:  pick(d, 0, 20*time.Microsecond, 300*time.Microsecond, 2*time.Millisecond),
		MaxInline: pick(d, 0, 0, 32, 80, -1),
	}
	if d.oneIn(3) {
		p := pick(d, ibvtest.Personalities()...)
		p.Config.Seed, p.Config.MaxDelay = seed, s.fabric.MaxDelay
		s.personality, s.fabric = p.Name, p.Config
	}
	if s.tight {
		s.fabric.MaxCQEntries = pick(d, 63, 127, 255)
		s.fabric.MaxQP = pick(d, 0, 0, 0, 4)
		s.fabric.Memlock = pick[int64](d, 1<<30, 1<<30, 1<<30, 640<<10)
	}
	for i := range s.hosts {
		s.hosts[i] = s.newHost(d)
	}
	for range d.upTo(10) {
		s.talks = append(s.talks, s.newTalk(d))
	}
	for i := range pick(d, 0, 0, 1, 1, 2) {
		s.faults = append(s.faults, s.newFault(d, i == 0))
	}
	if d.oneIn(20) {
		s.stopReader(d)
	} else if d.oneIn(20) {
		s.outgrowWindows(d)
	}
	// Probes bring completions, which would hide a lost wakeup. So keepalive is
	// on only where a fault calls for it, and now and then for its own sake.
	if s.needsKeepAlive() || d.oneIn(8) {
		for i := range s.hosts {
			period := pick(d, 50*time.Millisecond, time.Second)
			s.hosts[i].conn.KeepAliveConfig = net.KeepAliveConfig{Enable: true, Idle: period, Interval: period}
		}
	}
	return s
}

// stopReader leaves one connection, since others could use up the paused host's
// shared receives.
func (s *scenario) stopReader(d dice) {
	s.talks, s.faults = s.talks[:1], nil
	p := &s.talks[0]
	p.pattern, p.rounds = stoppedReader, 1
	for i := range p.ends {
		p.ends[i].size, p.ends[i].cutAfter, p.ends[i].deadlines = 0, 0, false
	}
	writer := &p.ends[d.IntN(2)]
	writer.size, writer.maxWrite = 400000, max(writer.maxWrite, 200)
}

// outgrowWindows sends bursts larger than the first window, with pauses about as
// long as it takes for the window to be retracted.
func (s *scenario) outgrowWindows(d dice) {
	for i := range s.hosts {
		h := &s.hosts[i]
		h.conn.ReadBuffer, h.stack.UnreadLimit = 0, pick[int64](d, 0, 1<<20)
		h.stack.SegmentSize = 4096
		if s.tight {
			h.stack.MemoryLimit = 1 << 20
		}
	}
	for i := range min(len(s.talks), 2) {
		p := &s.talks[i]
		p.pattern, p.rounds = pingPong, 3
		p.rest = pick(d, 50*time.Millisecond, time.Second) + time.Duration(d.IntN(int(60*time.Millisecond)))
		for j := range p.ends {
			e := &p.ends[j]
			e.size, e.maxWrite, e.maxRead = pick(d, 100, 300_000+d.IntN(300_000)), 400_000, 100_000
		}
	}
}

func (s *scenario) newHost(d dice) hostPlan {
	h := hostPlan{
		stack: rsock.StackConfig{
			SegmentSize: pick(d, 256, 300, 1200, 2048, 4096),
			UnreadLimit: pick[int64](d, 0, 0, 32<<10),
			NoSRQ:       d.oneIn(8),
		},
		conn: rsock.Config{
			ReadBuffer:  pick(d, 0, 0, 4<<10, 20<<10),
			WriteBuffer: pick(d, 0, 0, 1, 8<<10),
			// On a clock that stands still, a spin lasts one poll a nanosecond.
			SpinTime:  pick[time.Duration](d, -1, -1, 4, 40),
			KeepAlive: -1,
		},
	}
	if s.tight {
		h.stack.MemoryLimit = int64(48<<10 + h.stack.SegmentSize*pick(d, 40, 64, 128))
	}
	return h
}

func (s *scenario) newTalk(d dice) talkPlan {
	tick := s.tick()
	p := talkPlan{pattern: pick(d, halfClose, exchange, oneWay, pingPong), rounds: 1}
	p.start = pick(d, 0, d.wait(40*tick))
	if d.oneIn(6) {
		p.dialLimit = d.wait(2 * tick)
	}
	// Host 0 has most of the connections, so that they compete for its device.
	hosts := pick(d, [2]int{1, 0}, [2]int{1, 0}, [2]int{2, 0}, [2]int{0, 1}, [2]int{0, 2}, [2]int{1, 2})
	for i, host := range hosts {
		e := endPlan{
			host: host, seed: d.Uint64(),
			maxWrite: pick(d, 8, 200, 3000, 40000), maxRead: pick(d, 100, 3000, 40000),
			loans: d.oneIn(3), deadlines: d.oneIn(5), naps: d.oneIn(4), nagle: d.oneIn(6),
		}
		e.size = d.upTo(min(200*e.maxWrite, 60000)) - 1
		if d.oneIn(5) {
			e.stall = d.wait(200 * tick)
		}
		if p.pattern == pingPong {
			e.size, p.rounds = d.upTo(min(4*e.maxWrite, 5000)), d.upTo(20)
		}
		p.ends[i] = e
	}
	if p.pattern == oneWay {
		p.ends[d.IntN(2)].size = 0
	}
	if d.oneIn(5) {
		after := d.wait(30 * tick)
		for _, i := range pick(d, []int{0}, []int{1}, []int{0, 1}) {
			p.ends[i].cutAfter, p.ends[i].reset = after, d.oneIn(3)
		}
	}
	return p
}
