package stream

import (
	"sync"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

const (
	// keepThreshold is the payload from which a copy costs more than keeping its
	// buffer until Read.
	keepThreshold = 1024
	// The dispatch of a whole completion queue can wait for a stream's lock. So a
	// copy of unlockedCopy bytes or more runs without it, and one Read makes
	// shorter ones until they add up to maxLockedCopy.
	unlockedCopy, maxLockedCopy = 8 << 10, 64 << 10
)

// A receiver is the incoming half of a stream. It keeps what arrives until it is
// read, and sends nothing: the sender asks its window what the peer is owed.
type receiver struct {
	window window
	inbox  inbox
	// pool is where the inbox's buffers go back to, and holder its way to ask for them.
	pool    *buffers.Pool
	holder  buffers.Holder
	counter dataCounter
	loan    lentPiece
	// readTwice counts the bytes in the inbox that the window has seen consumed.
	readTwice int
	// reading says that a Read or Peek is under way.
	reading bool
	// ended says that the device's memory may go at any time.
	finReceived, ended bool
}

// init takes evict, which gets the lock and calls spill.
func (r *receiver) init(setup *Setup, counts *stats.Counters, evict func()) {
	r.window.init(setup.Unread, setup.ReadBuffer)
	r.inbox.memory, r.holder.Evict = &setup.Unread.Blocks, evict
	r.counter = dataCounter{counts, setup.Preamble.Received}
}

func (r *receiver) unread() int { return r.window.Unread() + r.readTwice }

func (r *receiver) closed() bool { return r.window.inflow == inflowDiscarded }

// A keeper says whether a receive buffer may wait for Read.
type keeper interface{ Keep(*buffers.Buffer) bool }

// takeData takes a payload that lies in b. blocked says that it has used up the
// peer's window.
func (r *receiver) takeData(data []byte, blocked bool, b *buffers.Buffer, queue keeper) (kept bool, err error) {
	if err := r.window.arrived(len(data), blocked, r.reading); err != nil {
		return false, err
	}
	r.counter.count(len(data), &r.counter.counts.BytesReceived, &r.counter.counts.SegmentsReceived)
	switch {
	case r.closed():
	case len(data) >= keepThreshold && queue.Keep(b):
		b.SetHolder(&r.holder)
		held := r.inbox.push()
		held.data, held.buffer = data, b
		return true, nil
	default:
		r.inbox.add(data, r.window.Unread())
	}
	return false, nil
}

func (r *receiver) takeFin() {
	r.finReceived = true
	r.window.stop(inflowFinished)
}

// end follows the last message.
func (r *receiver) end() {
	r.ended = true
	r.spill()
	r.window.stop(inflowFinished)
}

// close drops the bytes that wait and those still to come. It reports whether
// any were unread: those that a failed copy has put back are not.
func (r *receiver) close() (unread bool) {
	unread = !r.inbox.empty() && r.window.Unread() > 0
	for !r.inbox.empty() {
		r.free(r.inbox.pop())
	}
	r.window.stop(inflowDiscarded)
	return unread
}

// spill moves the unread bytes to ordinary memory.
func (r *receiver) spill() {
	r.counter.counts.BytesSpilled += uint64(r.inbox.spill(r.window.Unread(), func(b *buffers.Buffer) { r.pool.Put(b) }))
}

// copyOut moves bytes to p, and stops short where p faults. It releases mu, the
// stream's lock, during long copies.
func (r *receiver) copyOut(p []byte, mu *sync.Mutex, poller *progress.Poller) (n int) {
	for locked, ok := 0, true; ok && n < len(p) && !r.inbox.empty() && locked < maxLockedCopy; {
		var copied int
		if min(len(p)-n, len(r.inbox.first().data)) >= unlockedCopy && r.lendFirst() {
			first := r.inbox.pop()
			mu.Unlock()
			copied, ok = poller.Copy(p[n:], first.data)
			mu.Lock()
			r.putBack(first, copied)
		} else {
			copied, ok = r.copyLocked(p[n:])
			locked += copied
		}
		n += copied
	}
	r.inbox.compact()
	r.consumed(n)
	return n
}

// copyLocked copies the first piece, and the short ones that follow it.
func (r *receiver) copyLocked(p []byte) (n int, ok bool) {
	var room [progress.BatchSize]*buffers.Buffer
	emptied := room[:0]
	for more := true; more; {
		first := r.inbox.first()
		var copied int
		copied, ok = guarded.Copy(p[n:], first.data)
		if n += copied; copied < len(first.data) {
			first.data = first.data[copied:]
			break
		}
		if first.buffer != nil {
			emptied = append(emptied, first.buffer)
		} else {
			r.inbox.freeBlock(first.block)
		}
		r.inbox.drop()
		more = n < min(len(p), maxLockedCopy) && len(emptied) < cap(emptied) &&
			!r.inbox.empty() && len(r.inbox.first().data) < unlockedCopy
	}
	if len(emptied) > 0 {
		r.pool.Put(emptied...)
	}
	return n, ok
}

// consumed reopens the window by n bytes that the program took.
func (r *receiver) consumed(n int) {
	again := min(n, r.readTwice)
	r.readTwice -= again
	r.window.consumed(n - again)
}

// unconsume puts at most a block of bytes, which were read, back in front.
func (r *receiver) unconsume(data []byte) {
	r.inbox.unpop(r.inbox.copyOf(data))
	r.readTwice += len(data)
}

// lendFirst makes the first piece safe to use without the lock, once popped and
// until putBack. It fails if too many registered buffers are out already.
func (r *receiver) lendFirst() bool {
	if b := r.inbox.first().buffer; b != nil {
		if !r.pool.Lend(b) {
			return false
		}
		b.SetHolder(nil)
	}
	return true
}

// putBack drops n bytes of a lent piece. The others are read again next.
func (r *receiver) putBack(p piece, n int) {
	b := p.buffer
	if p.data = p.data[n:]; len(p.data) == 0 || r.closed() {
		r.free(p)
	} else if r.inbox.unpop(p); r.ended {
		r.spill()
	} else if b != nil {
		b.SetHolder(&r.holder)
	}
	if b != nil {
		r.pool.EndLoan(b)
	}
}

func (r *receiver) free(p piece) {
	if p.buffer != nil {
		r.pool.Put(p.buffer)
	} else {
		r.inbox.freeBlock(p.block)
	}
}
