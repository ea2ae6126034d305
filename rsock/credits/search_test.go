package credits_test

import (
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/rsock/credits"
)

// The search visits every state that two ends can reach over endless streams.
// States keep offsets relative to the bytes consumed, which makes them finite.
// Each move rebuilds the real counters from a state, runs them, and reads the
// next state back.

// origin is the offset of the next byte to be consumed, so every window wraps.
const origin = math.MaxUint64

const maxOffer = 7

var (
	errNoReceive = errors.New("send without a posted receive")
	errDeadlock  = errors.New("a writer is blocked though its peer has read everything")
	errLostFin   = errors.New("FIN is stuck")
	errFinOwed   = errors.New("the credit of a FIN never comes back")
	errUnbacked  = errors.New("more data under way than receives are posted for")
	errCutOpen   = errors.New("a cut of the share is never settled")
	errEndless   = errors.New("endless exchange of updates")
)

type kind uint8

const (
	data kind = iota + 1
	update
	fin
)

type message struct {
	kind                   kind
	credits, length, limit uint8
	share                  uint8
	ask                    bool
}

type end struct {
	send, owed       uint8
	sent, room       uint8
	unread, promised uint8
	// due says that the engine owes a call of advance. It may come arbitrarily
	// late, as it does in a batch of completions or behind a full send queue.
	due                           bool
	closing, finSent, finReceived bool
	// finOwed says that the peer's Close waits for the credit of its FIN, and
	// answerOwed that the peer has asked for one.
	finOwed, answerOwed bool
	// keepsTo is the share that this end has heard of. The next three are the
	// credits.Share that it gives, and backed the receives that it holds for that.
	keepsTo, next, told, awaited, backed uint8
	// inbound are the messages that each hold, or will take, a posted receive.
	inbound [maxOffer]message
	queued  uint8
}

type state [2]end

type terms struct {
	offers, windows [2]int
	// oneWay leaves the second end nothing to write.
	oneWay bool
	// iWARP makes each end answer a FIN with its credit.
	iWARP bool
	// shares are those that an end may give at any time. The first end gives only
	// the first of them unless bothShare.
	shares    []uint8
	bothShare bool

	// Faults, to show that the search finds them.
	missingReceives                       int
	noWindowUpdates, lateFin, noFinAnswer bool
	noAsk, earlySettling                  bool
}

// A move is one end at work on a copy of a state.
type move struct {
	*terms
	next       state
	who        int
	counter    credits.Counter
	share      credits.Share
	sendWindow credits.SendWindow
	recvWindow credits.RecvWindow
	err        error
}

func (m *move) begin(s *state, who int) *end {
	m.next, m.who = *s, who
	e := &m.next[who]
	m.counter.Init(m.offers[who], m.offers[1-who])
	m.counter.Set(int(e.send), int(e.owed))
	m.counter.KeepTo(int(e.keepsTo))
	m.share = credits.ShareAt(&m.counter, e.next, e.told, e.awaited)
	sent, received := origin+uint64(e.sent), origin+uint64(e.unread)
	m.sendWindow = credits.SendWindowAt(sent, sent+uint64(e.room))
	m.recvWindow = credits.RecvWindowAt(origin, received, received+uint64(e.promised))
	return e
}

func (m *move) finish() state {
	e := &m.next[m.who]
	send, owed := m.counter.Load()
	e.send, e.owed, e.room = uint8(send), uint8(owed), uint8(m.sendWindow.Room())
	e.unread, e.promised = uint8(m.recvWindow.Unread()), uint8(m.recvWindow.Promised())
	e.next, e.told, e.awaited = m.share.State()
	return m.next
}

// post is Conn.putHeader.
func (m *move) post(k kind, purpose credits.Purpose, length int) {
	ask := m.share.Lowers() && !m.noAsk
	returned, _ := m.counter.Spend(purpose)
	m.share.Sent(&m.counter)
	limit := m.recvWindow.Advertise(m.windows[m.who])
	m.next[m.who].finOwed, m.next[m.who].answerOwed = false, false
	peer := &m.next[1-m.who]
	if int(peer.queued) >= m.offers[1-m.who]-m.missingReceives {
		m.err = errNoReceive
		return
	}
	peer.inbound[peer.queued] = message{k, uint8(returned), uint8(length), uint8(limit - origin), uint8(m.share.Next()), ask}
	if peer.queued++; k == data && peer.queued > peer.backed {
		m.err = errUnbacked
	}
}

func (m *move) windowUpdateDue(e *end) bool {
	return !m.noWindowUpdates && !e.finReceived && m.recvWindow.UpdateDue(m.windows[m.who])
}

// advance makes the decisions of Conn.advance.
func (m *move) advance(e *end) {
	e.due = false
	if e.closing && !e.finSent && m.counter.Allows(credits.Fin) && (!m.lateFin || m.sendWindow.Room() > 0) {
		e.finSent = true
		m.post(fin, credits.Fin, 0)
	}
	switch {
	case m.counter.Allows(credits.Return):
		m.post(update, credits.Return, 0)
	case (e.finOwed && !m.noFinAnswer || e.answerOwed || m.share.CutDue() || m.windowUpdateDue(e)) && m.counter.Allows(credits.Data):
		m.post(update, credits.Data, 0)
	}
}

// receive is Conn.takeMessage.
func (m *move) receive(e *end) {
	in := e.inbound[0]
	copy(e.inbound[:], e.inbound[1:])
	e.queued--
	e.inbound[e.queued] = message{}
	e.due, e.finReceived = true, e.finReceived || in.kind == fin
	e.finOwed = e.finOwed || m.iWARP && in.kind == fin
	m.err = errors.Join(m.err, m.counter.Received(int(in.credits)),
		m.sendWindow.Extend(origin+uint64(in.limit)), m.recvWindow.Arrived(int(in.length)))
	e.keepsTo, e.answerOwed = in.share, e.answerOwed || in.ask
	if most, settled := m.share.Returned(int(in.credits)); settled {
		e.backed = uint8(most)
	}
}

// give changes the share, as the receives of a device may at any time.
func (m *move) give(e *end, share uint8) {
	m.share.Set(int(share))
	if e.due, e.backed = true, max(e.backed, share); m.earlySettling {
		e.backed = share
	}
}

func (m *move) write(e *end, n int) {
	m.sendWindow.Spend(n)
	e.sent += uint8(n)
	m.post(data, credits.Data, n)
}

// read takes one byte, and moves the origin of its stream past it.
func (m *move) read(e *end) {
	m.recvWindow.Consumed(1)
	e.due = e.due || m.windowUpdateDue(e)
	peer := &m.next[1-m.who]
	peer.sent--
	for i := range peer.queued {
		peer.inbound[i].limit--
	}
}

// byEngines appends the states that follow s without any application's help.
func (m *move) byEngines(s *state, into []state) []state {
	for who := range s {
		if s[who].queued > 0 {
			m.receive(m.begin(s, who))
			into = append(into, m.finish())
		}
		if s[who].due {
			m.advance(m.begin(s, who))
			into = append(into, m.finish())
		}
	}
	return into
}

func (m *move) writable(s *state, who int) int {
	if m.begin(s, who); m.counter.Spare() == 0 {
		return 0
	}
	return m.sendWindow.Room()
}

func (m *move) byApplications(s *state, into []state) []state {
	for who := range s {
		if s[who].unread > 0 {
			m.read(m.begin(s, who))
			into = append(into, m.finish())
		}
		for _, share := range m.shares {
			if share != s[who].next && (who == 1 || m.bothShare) {
				m.give(m.begin(s, who), share)
				into = append(into, m.finish())
			}
		}
		if s[who].closing {
			continue
		}
		for n := m.writable(s, who); n > 0 && (who == 0 || !m.oneWay); n-- {
			m.write(m.begin(s, who), n)
			into = append(into, m.finish())
		}
		e := m.begin(s, who)
		e.closing, e.due = true, true
		into = append(into, m.finish())
	}
	return into
}

// checkAtRest judges a state in which the engines have nothing left to do.
func (m *move) checkAtRest(s *state) error {
	for who := range s {
		switch peer := &s[1-who]; {
		case s[who].closing && !peer.finReceived:
			return errLostFin
		case s[who].finOwed:
			return errFinOwed
		case s[who].awaited > 0 || s[who].next < s[who].told:
			return errCutOpen
		case !s[who].closing && peer.unread == 0 && m.writable(s, who) == 0:
			return errDeadlock
		}
	}
	return nil
}

type searcher struct {
	move
	// settled is false while a state is on the path of engine moves being followed.
	settled map[state]bool
	pending []state
}

// settle follows the engines' moves from s, all of which must come to rest.
func (x *searcher) settle(s state) error {
	if done, seen := x.settled[s]; seen {
		if !done {
			return fmt.Errorf("%w: %+v", errEndless, s)
		}
		return nil
	}
	x.settled[s] = false
	x.pending = append(x.pending, s)
	var room [4]state
	following := x.byEngines(&s, room[:0])
	if x.err == nil && len(following) == 0 {
		x.err = x.checkAtRest(&s)
	}
	if x.err != nil {
		return fmt.Errorf("%w: %+v", x.err, s)
	}
	for _, next := range following {
		if err := x.settle(next); err != nil {
			return err
		}
	}
	x.settled[s] = true
	return nil
}

func search(t terms) (states int, err error) {
	x := &searcher{move: move{terms: &t}, settled: map[state]bool{}}
	var first state
	for who := range first {
		first[who] = end{send: uint8(t.offers[1-who]), room: uint8(t.windows[1-who]), promised: uint8(t.windows[who])}
	}
	for who := range first {
		share := uint8(t.offers[who])
		if len(t.shares) > 0 {
			share = t.shares[0]
		}
		first[who].next, first[who].told, first[who].backed, first[1-who].keepsTo = share, share, share, share
	}
	// The dialer's opening message costs what an update does.
	x.begin(&first, 0)
	x.post(update, credits.Data, 0)
	for following := []state{x.finish()}; ; {
		for _, next := range following {
			if err := x.settle(next); err != nil {
				return 0, err
			}
		}
		if len(x.pending) == 0 {
			return len(x.settled), x.err
		}
		s := x.pending[len(x.pending)-1]
		x.pending = x.pending[:len(x.pending)-1]
		following = x.byApplications(&s, following[:0])
	}
}

func TestEveryInterleaving(t *testing.T) {
	for _, c := range []terms{
		{offers: [2]int{4, 4}, windows: [2]int{1, 1}},
		{offers: [2]int{4, 4}, windows: [2]int{2, 2}},
		{offers: [2]int{4, 5}, windows: [2]int{2, 1}},
		{offers: [2]int{5, 5}, windows: [2]int{1, 1}},
		{offers: [2]int{6, 4}, windows: [2]int{1, 1}},
		{offers: [2]int{4, 4}, windows: [2]int{1, 8}, oneWay: true},
		{offers: [2]int{4, 7}, windows: [2]int{1, 4}, oneWay: true},
		{offers: [2]int{4, 4}, windows: [2]int{2, 2}, iWARP: true},
		{offers: [2]int{4, 5}, windows: [2]int{2, 1}, iWARP: true},
		{offers: [2]int{6, 4}, windows: [2]int{1, 1}, iWARP: true},
		{offers: [2]int{4, 7}, windows: [2]int{1, 4}, oneWay: true, iWARP: true},
		{offers: [2]int{5, 5}, windows: [2]int{1, 1}, shares: []uint8{2}},
		{offers: [2]int{7, 7}, windows: [2]int{1, 1}, shares: []uint8{3}},
		{offers: [2]int{4, 4}, windows: [2]int{1, 1}, shares: []uint8{2, 4}, oneWay: true},
		{offers: [2]int{4, 5}, windows: [2]int{1, 3}, shares: []uint8{2, 3}, oneWay: true},
	} {
		t.Run(fmt.Sprintf("credits %v windows %v iWARP %v shares %v", c.offers, c.windows, c.iWARP, c.shares), func(t *testing.T) {
			states, err := search(c)
			require.NoError(t, err)
			require.Greater(t, states, 1000)
			t.Log(states, "states")
		})
	}
}

func TestSearchFindsFaults(t *testing.T) {
	offers, windows := [2]int{4, 4}, [2]int{1, 1}
	for want, faulty := range map[error]terms{
		errNoReceive: {offers: offers, windows: windows, missingReceives: 1},
		errDeadlock:  {offers: offers, windows: windows, noWindowUpdates: true},
		errLostFin:   {offers: offers, windows: windows, lateFin: true},
		errFinOwed:   {offers: offers, windows: windows, iWARP: true, noFinAnswer: true},
		errUnbacked:  {offers: [2]int{4, 5}, windows: [2]int{1, 3}, shares: []uint8{3, 2}, oneWay: true, earlySettling: true},
		errCutOpen:   {offers: offers, windows: windows, shares: []uint8{4, 2}, oneWay: true, noAsk: true},
		errEndless:   {offers: [2]int{credits.Min - 1, credits.Min - 1}, windows: windows},
	} {
		_, err := search(faulty)
		require.ErrorIs(t, err, want)
	}
}
