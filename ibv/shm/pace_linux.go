package shm

import "github.com/rsock-go/rnet/ibv"

const (
	// A link is streaming while it takes paceSample messages for every
	// paceSample/streamRatio that it sends, or fewer.
	paceSample, streamRatio = 128, 8
	// fullBatch is how many messages are worth a poll.
	fullBatch = 16
	// paceRounds of an empty loop take about 300 ns.
	paceRounds = 1000
)

// A pacer keeps Poll from chasing a peer that streams short messages. Reading a slot
// that is being written takes its cache lines away, which costs the sender more than
// all its other work. So the poll after a small batch first lets the next one form.
type pacer struct {
	streaming, due bool
	// taken counts messages since sent was read from the link.
	taken int
	sent  uint64
}

// took notes a batch that is not empty.
func (p *pacer) took(l *link, batch []ibv.Completion) {
	if p.taken += len(batch); p.taken >= paceSample && l.tx.mu.TryLock() {
		p.streaming = l.tx.sent-p.sent <= uint64(p.taken/streamRatio)
		p.taken, p.sent = 0, l.tx.sent
		l.tx.mu.Unlock()
	}
	p.due = p.streaming && len(batch) < fullBatch && batch[len(batch)-1].Len <= slotPayload
}

// wait counts, since a clock may stand still.
func (p *pacer) wait() {
	p.due = false
	for range paceRounds { //nolint:revive // the loop is the wait
	}
}
