package shm

import "github.com/rsock-go/rnet/ibv"

const (
	// A link is streaming while it takes paceSample messages for every
	// paceSample/streamRatio that it sends, or fewer.
	paceSample, streamRatio = 128, 8
	// A batch of fullBatch messages is followed by no wait.
	smallBatch, fullBatch = 12, 16
	// A wait is so many rounds of an empty loop. The most take about 2 µs.
	roundsStep, maxRounds = 250, 6000
)

// A pacer keeps Poll from chasing a peer that streams short messages. Reading a slot
// that is being written takes its cache lines away, which costs the sender more than
// all its other work. So the poll after a small batch first lets the next one form.
type pacer struct {
	streaming, due bool
	// taken counts messages since sent was read from the link.
	taken int
	sent  uint64
	// rounds is the length of the wait, which seeks batches between the two sizes.
	rounds int
}

// took notes a batch that is not empty.
func (p *pacer) took(l *link, batch []ibv.Completion) {
	if p.taken += len(batch); p.taken >= paceSample && l.tx.mu.TryLock() {
		p.streaming = l.tx.sent-p.sent <= uint64(p.taken/streamRatio)
		p.taken, p.sent = 0, l.tx.sent
		l.tx.mu.Unlock()
	}
	switch {
	case !p.streaming:
		p.rounds = 0
	case len(batch) < smallBatch:
		p.rounds = min(p.rounds+roundsStep, maxRounds)
	case len(batch) >= fullBatch:
		p.rounds = max(p.rounds-2*roundsStep, 0)
	}
	p.due = p.streaming && len(batch) < fullBatch && batch[len(batch)-1].Len <= slotPayload
}

// wait counts, since a clock may stand still.
func (p *pacer) wait() {
	p.due = false
	for range p.rounds { //nolint:revive // the loop is the wait
	}
}
