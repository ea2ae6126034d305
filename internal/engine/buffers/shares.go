package buffers

import (
	"maps"
	"slices"

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// This file divides an SRQ among its queue pairs. Each has a share: how many
// messages of data its peer may have under way. A quiet one has the floor. One
// whose peer asks for more becomes busy, and the busy ones divide a budget evenly.
// Receives are posted for a share before it is given, and counted as taken until
// the peer has seen it lowered. A share holds its peer back only as far as others
// may need the receives, which its grip says.

const (
	floorShare  = 4
	shareGrowth = 4
	// plenty is the most that shares above the floor add up to. More would only
	// lengthen the queue in front of a receiver that is the bottleneck.
	plenty = 1024
	// quietSweeps is how long a busy queue pair may leave its share unused, and how
	// long its peer may take to answer a cut.
	quietSweeps = 3
	// While fair shares hold peers back, a sweep is due each time that they have
	// asked for more turnsPerSweep times each, on average.
	turnsPerSweep = 32
	// fewSenders is the most busy queue pairs whose shares are never firm.
	fewSenders = 4
)

// shares is the part of a sharedQueue that this file keeps, under its lock.
type shares struct {
	queuePairs int
	busy       map[*sharedReceives]struct{}
	// loose has the queue pairs that joined among few, until they are many.
	loose map[*sharedReceives]struct{}
	// firm counts the shares with that grip.
	firm int
	// held is the sum of what is backed for the busy.
	held int
	// highest is at least the share of any that a review has yet to reach.
	highest int
	// turns counts the requests since the last sweep that the fair share has limited.
	sweeps, turns int
}

// A share is the part of a sharedReceives that this file keeps. It changes only
// with both its owner's lock and the queue's.
type share struct {
	// backed is more than given while the peer may not know of a cut.
	given, backed int
	isBusy        bool
	grip          wire.Grip
	// sweeps is the queue's at the last review. unused counts those since the share
	// was last needed, and unanswered those since a cut.
	sweeps, unused, unanswered int
	review                     func()
}

// capacity leaves out the receives that wait to be replaced in one post.
func (q *sharedQueue) capacity() int { return q.size.MaxSRQDepth - q.slack() }
func (q *sharedQueue) slack() int    { return q.size.SRQDepth - q.size.Credits }

func (q *sharedQueue) floors() int { return floorShare * (q.queuePairs - len(q.busy)) }

// neededDepth backs every busy share, and the floors that there is room for.
func (q *sharedQueue) neededDepth() int {
	return min(max(q.slack()+q.held+min(q.floors(), q.size.FloorReceives), q.size.SRQDepth), q.size.MaxSRQDepth)
}

func (q *sharedQueue) budget() int {
	return min(q.capacity()-min(q.floors(), q.size.FloorReceives), max(plenty, floorShare*len(q.busy)))
}

func (q *sharedQueue) fairShare() int {
	return min(max(q.budget()/len(q.busy), credits.MinShare), q.size.Credits)
}

// contended reports whether the busy hold more than the first depth backs, or are held firmly.
func (q *sharedQueue) contended() bool { return q.held > q.size.Credits || q.firm > 0 }

// deepen posts the receives that the shares need, and returns how many of them it
// could not. An error shows again when the queue is next refilled.
func (q *sharedQueue) deepen() (short int) {
	more := q.neededDepth() - q.depth
	if more <= 0 {
		return 0
	}
	q.setDepth(q.depth + more)
	if shortage, err := q.post(); shortage != nil || err != nil {
		short = min(max(int(q.missing.Load()), 0), more)
		q.setDepth(q.depth - short)
	}
	return short
}

// sweepShares ages the busy queue pairs.
func (q *sharedQueue) sweepShares() {
	q.sweeps, q.turns = q.sweeps+1, 0
	go q.reviewBusy()
}

// reviewBusy has each busy queue pair call Review. It takes their owners' locks.
func (q *sharedQueue) reviewBusy() {
	q.mu.Lock()
	busy := slices.Collect(maps.Keys(q.busy))
	q.mu.Unlock()
	reviewAll(busy)
}

func reviewAll(list []*sharedReceives) {
	for _, r := range list {
		r.review()
	}
}

// join gives all its credits to a queue pair that finds no other busy, since the
// first depth backs them.
func (r *sharedReceives) join() {
	q := r.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queuePairs++
	if r.given, r.backed = floorShare, floorShare; len(q.busy) == 0 {
		r.given, r.backed, q.highest = q.size.Credits, q.size.Credits, q.size.Credits
		r.setBusy(true)
	}
	if q.queuePairs <= q.size.LooseConns {
		q.loose[r] = struct{}{}
	} else if len(q.loose) > 0 {
		go reviewAll(slices.Collect(maps.Keys(q.loose)))
		clear(q.loose)
	}
	r.regrip()
	q.deepen()
}

// regrip follows anything that may have changed the pressure on the queue.
func (r *sharedReceives) regrip() {
	q := r.queue
	if r.grip == wire.Firm {
		q.firm--
	}
	switch _, loose := q.loose[r]; {
	case r.isBusy && r.unused < quietSweeps && len(q.busy) > fewSenders && r.given >= q.fairShare() && r.given < q.size.Credits:
		r.grip = wire.Firm
		q.firm++
	case loose:
		r.grip = wire.Loose
	default:
		r.grip = wire.Wary
	}
}

func (r *sharedReceives) Close() {
	q := r.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	r.setBusy(false)
	delete(q.loose, r)
	r.regrip()
	q.queuePairs--
	q.sweeper.start()
}

func (r *sharedReceives) setBusy(busy bool) {
	switch q := r.queue; {
	case busy == r.isBusy:
	case busy:
		q.busy[r], r.sweeps = struct{}{}, q.sweeps
		q.held += r.backed
	default:
		delete(q.busy, r)
		q.held -= r.backed
	}
	r.isBusy = busy
}

func (r *sharedReceives) back(n int) {
	r.queue.held += n - r.backed
	r.backed = n
}

func (r *sharedReceives) Share() int      { return r.given }
func (r *sharedReceives) Grip() wire.Grip { return r.grip }

func (r *sharedReceives) Unbacked() int {
	q := r.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	return max(q.floors()-q.size.FloorReceives, 0) / floorShare
}

func (r *sharedReceives) Grow() {
	q := r.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	r.setBusy(true)
	r.unused = 0
	fair, before := q.fairShare(), r.backed
	wanted := min(shareGrowth*r.given, fair)
	r.back(max(min(wanted, before+q.budget()-q.held), before))
	r.back(max(r.backed-q.deepen(), before))
	r.given = min(wanted, r.backed)
	if r.given < wanted && q.highest > fair {
		q.highest = fair
		go q.reviewBusy()
	}
	if wanted == fair && fair < q.size.Credits {
		if q.turns++; q.turns >= turnsPerSweep*len(q.busy) {
			q.sweepShares()
		}
	}
	r.regrip()
	if q.highest = max(q.highest, r.given); q.contended() {
		q.sweeper.start()
	}
}

func (r *sharedReceives) Review() {
	q := r.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	defer r.regrip()
	if !r.isBusy {
		return
	}
	if r.sweeps != q.sweeps {
		r.sweeps = q.sweeps
		if r.unused++; r.taken >= uint64(r.given) {
			r.unused, r.taken = 0, 0
		}
		if r.backed > r.given {
			r.unanswered++
		}
	}
	if r.given = min(r.given, q.fairShare()); r.unused >= quietSweeps {
		r.given = min(r.given, floorShare)
	}
	// A peer that is stopped, or will not answer, is left to RNR retry.
	if r.backed == r.given || r.unanswered >= quietSweeps {
		r.settle(r.given)
	}
}

func (r *sharedReceives) Settle(most int) {
	r.queue.mu.Lock()
	defer r.queue.mu.Unlock()
	if r.isBusy {
		r.settle(most)
		r.regrip()
	}
}

func (r *sharedReceives) settle(most int) {
	r.back(min(r.backed, max(most, r.given)))
	if r.unanswered = 0; r.unused >= quietSweeps && r.backed <= floorShare {
		r.setBusy(false)
		r.given, r.backed = floorShare, floorShare
	}
}
