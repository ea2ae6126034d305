package moves

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"time"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

// A scenario is all that a seed decides. Host 0 dials, and host 1 listens.
type scenario struct {
	fabric ibvtest.Config
	// personality names the adapter that the fabric plays, if any.
	personality string
	hosts       [2]hostPlan
	talks       []talkPlan
	faults      []fault
	// rest is about how long the programs pause between rounds.
	rest time.Duration
}

type hostPlan struct {
	limits stack.Limits
	conn   stack.Config
}

// A talkPlan is the life of one connection.
type talkPlan struct {
	link anchortest.LinkConfig
	// late starts the connection with no path, and rejoin is its keeper's delay.
	late   bool
	rejoin time.Duration
	rounds int
	// pingPong has end 1 write only once it has read the round.
	pingPong bool
	ends     [2]endPlan
}

// An ending is what an end does after its last round.
type ending string

const (
	halfClose ending = "CloseWrite, read to EOF, Close"
	fullClose ending = "Close"
	// These do not wait for the last round's bytes.
	earlyClose ending = "Close with bytes unread"
	reset      ending = "Close with linger 0"
	exit       ending = "exit"
)

type endPlan struct {
	seed uint64
	// size is what the end writes, in each round.
	size              int
	maxWrite, maxRead int
	// stall delays the first read.
	stall                         time.Duration
	loans, deadlines, naps, nagle bool
	ending                        ending
	// cutAfter, if set, brings the ending about under the end's blocked calls.
	cutAfter time.Duration
	// detachFrom, if set, is the count of reads from which the reader tries for the descriptor.
	detachFrom int
}

func (p endPlan) abrupt() bool { return p.ending != halfClose && p.ending != fullClose }

// tick is the scale of the scenario's own waits: about a round trip.
func (s *scenario) tick() time.Duration { return max(s.fabric.MaxDelay, 10*time.Microsecond) }

func (s *scenario) String() string {
	var b strings.Builder
	f := s.fabric
	fmt.Fprintf(&b, "fabric: %s, no SRQ %v, delay %v, retries %v, inline %d, CQ %d, QPs %d; rest %v\n",
		s.personality, f.NoSRQ, f.MaxDelay, f.RetryTimeout, f.MaxInline, f.MaxCQEntries, f.MaxQP, s.rest)
	for i, h := range s.hosts {
		fmt.Fprintf(&b, "host %d: %+v, window %d, write buffer %d, spin %v\n", i, h.limits, h.conn.ReadBuffer, h.conn.WriteBuffer, h.conn.SpinTime)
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

func (d dice) wait(most time.Duration) time.Duration {
	return 1 + time.Duration(d.Int64N(int64(most))>>(2*d.IntN(3)))
}

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func newScenario(seed uint64) *scenario {
	d := newDice(seed, 1)
	s := &scenario{rest: pick(d, 0, 0, 40*time.Millisecond, 600*time.Millisecond)}
	s.fabric = ibvtest.Config{NoSRQ: seed%3 == 1, MaxInline: pick(d, 0, 0, 32, 80, -1)}
	if d.oneIn(4) {
		p := pick(d, ibvtest.Personalities()...)
		s.personality, s.fabric = p.Name, p.Config
		s.fabric.IWARP = false // on which network tcp has no path
	}
	s.fabric.Seed, s.fabric.MaxDelay = seed, pick(d, 0, 20*time.Microsecond, 300*time.Microsecond, time.Millisecond)
	s.fabric.RetryTimeout = pick(d, 0, 7*time.Second, 7*time.Second)
	tight := d.oneIn(2)
	if tight {
		s.fabric.MaxCQEntries = pick(d, 63, 127, 255)
	}
	for range pick(d, 1, 1, 1, 2) {
		s.talks = append(s.talks, s.newTalk(d))
	}
	if first := s.talks[0].ends; first[0].detachFrom+first[1].detachFrom == 0 || !d.oneIn(3) {
		s.addFaults(d)
	}
	for i := range s.hosts {
		s.hosts[i] = s.newHost(d, tight)
	}
	return s
}

func (s *scenario) newHost(d dice, tight bool) hostPlan {
	h := hostPlan{
		limits: stack.Limits{SegmentSize: pick(d, 256, 1200, 2048, 4200), UnreadLimit: pick[int64](d, 0, 0, 32<<10), NoSRQ: d.oneIn(8)},
		conn: stack.Config{
			ReadBuffer: pick(d, 0, 4<<10, 4<<10, 20<<10), WriteBuffer: pick(d, 0, 0, 1, 8<<10),
			// On a clock that stands still, a spin lasts one poll a nanosecond.
			SpinTime: pick[time.Duration](d, -1, -1, 4), KeepAlive: -1,
		},
	}
	if tight {
		h.limits.MemoryLimit = int64(48<<10 + h.limits.SegmentSize*pick(d, 40, 64, 128))
	}
	// Probes bring completions, which would hide a lost wakeup. Only a path with no anchor needs them.
	if s.anchorEnds() && (s.harmsPaths() || s.exits()) {
		h.conn.KeepAliveConfig = net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second}
	}
	return h
}

func (s *scenario) exits() bool {
	for _, p := range s.talks {
		if p.ends[0].ending == exit || p.ends[1].ending == exit {
			return true
		}
	}
	return false
}

func (s *scenario) newTalk(d dice) talkPlan {
	tick := s.tick()
	p := talkPlan{
		late: d.oneIn(8), rejoin: pick(d, tick, 10*tick, 300*time.Millisecond), rounds: pick(d, 1, 2, 4, 6), pingPong: d.oneIn(3),
		link: pick(d,
			anchortest.LinkConfig{MinBuffer: 300},
			anchortest.LinkConfig{MinBuffer: 600, MaxDelay: 50 * time.Microsecond},
			anchortest.LinkConfig{MinBuffer: 4000, MaxDelay: time.Millisecond},
			anchortest.LinkConfig{MinBuffer: 64000, MaxDelay: tick}),
	}
	p.link.Seed = d.Uint64()
	for i := range p.ends {
		e := endPlan{
			seed: d.Uint64(), maxWrite: pick(d, 8, 200, 3000, 20000), maxRead: pick(d, 300, 3000, 20000),
			loans: d.oneIn(3), deadlines: d.oneIn(5), naps: d.oneIn(3), nagle: d.oneIn(6), ending: pick(d, halfClose, fullClose),
		}
		if !d.oneIn(8) {
			e.size = d.upTo(min(150*e.maxWrite, maxBytes) / p.rounds)
		}
		if d.oneIn(4) {
			e.stall = d.wait(pick(d, 100*tick, 800*time.Millisecond, 4*time.Second))
		}
		p.ends[i] = e
	}
	if d.oneIn(4) {
		for range pick(d, 1, 1, 2) {
			p.ends[d.IntN(2)].detachFrom = d.upTo(40)
		}
	}
	if d.oneIn(4) {
		e := &p.ends[d.IntN(2)]
		if e.ending = pick(d, earlyClose, earlyClose, reset, exit, exit); d.oneIn(2) {
			e.cutAfter = s.someTime(d)
		}
	}
	return p
}

// someTime is likely to fall within a round, or between two.
func (s *scenario) someTime(d dice) time.Duration {
	return time.Duration(d.IntN(4))*s.rest + d.wait(pick(d, 20*s.tick(), 60*s.tick(), s.rest+s.tick()))
}
