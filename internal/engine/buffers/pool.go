package buffers

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

const (
	chunkBuffers = sizing.ChunkBuffers
	// loanShare keeps loans to a quarter of the buffers that a pool can spare.
	// Past it they come from ordinary memory, so borrowers starve nobody.
	loanShare = 4
)

// A Buffer is a piece of registered memory. It has one owner at a time: the
// pool, the device, a holder or a borrower.
type Buffer struct {
	ibv.SGE
	chunk *chunk
	// id names the buffer in receive requests: its place in the pool's table,
	// under the generation of its chunk. Its top bit is clear.
	id     uint64
	holder atomic.Pointer[Holder]
	// replaced says that another buffer was posted in its place. The pool's lock guards it.
	replaced bool
	// shared says that it has a second owner. The send pool's lock guards it.
	shared bool
	// used says that it may have pages to discard. The pool's lock guards it.
	used bool
}

// A Holder keeps unread bytes in receive buffers.
type Holder struct {
	// Evict moves them to ordinary memory and puts the buffers back.
	Evict func()
}

// SetHolder says whom to evict when the pool needs b. Nil is nobody.
func (b *Buffer) SetHolder(h *Holder) { b.holder.Store(h) }

func (b *Buffer) recvRequest() ibv.RecvRequest { return ibv.RecvRequest{ID: b.id, SGE: b.SGE} }

// A chunk is a memory region cut into buffers.
type chunk struct {
	mr         ibv.MR
	buffers    [chunkBuffers]Buffer
	free, lent int
	// retired keeps the free buffers from being used again. The last one closes the chunk.
	retired bool
}

// A Pool is a device's registered buffers for one use. It grows a chunk at a
// time, and the sweeper shrinks it.
type Pool struct {
	pools               *Pools
	access              ibv.Access
	bufferSize, maxLent int
	// lead is the part of bufferSize that lies unused before each buffer.
	lead int
	// table finds a chunk by its index without a lock. It is copied on change.
	table atomic.Pointer[[]*chunk]
	// sparse says that the chunks are of type ibv.SparseMR.
	sparse atomic.Bool

	mu                   sync.Mutex
	free                 []*Buffer
	size, lent, replaced int
	// leastFree is the fewest free buffers since the last sweep.
	leastFree  int
	generation uint32
	closed     bool
}

func (p *Pool) chunks() []*chunk {
	if table := p.table.Load(); table != nil {
		return *table
	}
	return nil
}

// lookup returns the buffer that a receive completion names, or nil.
func (p *Pool) lookup(id uint64) *Buffer {
	chunks, place := p.chunks(), uint32(id)
	if i := int(place / chunkBuffers); i < len(chunks) && chunks[i] != nil {
		if b := &chunks[i].buffers[place%chunkBuffers]; b.id == id {
			return b
		}
	}
	return nil
}

// nextHolder returns a holder of one of the buffers, or nil. It searches on
// from the chunk after *cursor, so that each has its turn.
func (p *Pool) nextHolder(cursor *int) *Holder {
	chunks := p.chunks()
	for range len(chunks) {
		*cursor = (*cursor + 1) % len(chunks)
		if chunk := chunks[*cursor]; chunk != nil {
			for i := range chunk.buffers {
				if h := chunk.buffers[i].holder.Load(); h != nil {
					return h
				}
			}
		}
	}
	return nil
}

// get appends up to n buffers to into, growing the pool while it has fewer than
// limit. The error says why it could not grow.
func (p *Pool) get(into []*Buffer, n, limit int) ([]*Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.getLocked(into, n, limit)
}

func (p *Pool) getLocked(into []*Buffer, n, limit int) (_ []*Buffer, err error) {
	for len(p.free) < n && p.size < limit && err == nil {
		err = p.grow()
	}
	left := max(len(p.free)-n, 0)
	for _, b := range p.free[left:] {
		b.chunk.free--
		into = append(into, b)
	}
	clear(p.free[left:])
	p.free = p.free[:left]
	p.leastFree = min(p.leastFree, left)
	return into, err
}

// Get returns one buffer, or why the pool cannot grow.
func (p *Pool) Get() (*Buffer, error) {
	var one [1]*Buffer
	_, err := p.get(one[:0], 1, math.MaxInt)
	return one[0], err
}

// replace returns a buffer to post in place of b, or nil if limit buffers have
// been replaced and are not yet back.
func (p *Pool) replace(b *Buffer, limit int) *Buffer {
	p.mu.Lock()
	defer p.mu.Unlock()
	var one [1]*Buffer
	if p.replaced < limit {
		_, _ = p.getLocked(one[:0], 1, math.MaxInt)
	}
	if b.replaced = one[0] != nil; b.replaced {
		p.replaced++
	}
	return one[0]
}

// Put takes buffers back. Whoever finds one without its holder will find it free.
func (p *Pool) Put(buffers ...*Buffer) {
	p.mu.Lock()
	for _, b := range buffers {
		if b.holder.Load() != nil {
			b.holder.Store(nil)
		}
		if b.replaced {
			b.replaced = false
			p.replaced--
		}
		b.chunk.free++
		if b.used = true; !b.chunk.retired {
			p.free = append(p.free, b)
		} else if b.chunk.free == chunkBuffers {
			p.closeChunk(b.chunk)
		}
	}
	p.mu.Unlock()
	p.pools.sweeper.start()
}

// Retire takes a receive that the device has handed back, and has its chunk closed.
func (p *Pool) Retire(id uint64) {
	b := p.lookup(id)
	if b == nil {
		return
	}
	p.mu.Lock()
	if c := b.chunk; !c.retired {
		p.withdraw(c)
	}
	p.mu.Unlock()
	p.Put(b)
}

// withdraw leaves room for another chunk in place of c.
func (p *Pool) withdraw(c *chunk) {
	c.retired = true
	p.size -= chunkBuffers
	p.free = slices.DeleteFunc(p.free, func(b *Buffer) bool { return b.chunk == c })
	p.leastFree = min(p.leastFree, len(p.free))
}

func (p *Pool) closeChunk(c *chunk) {
	table := slices.Clone(p.chunks())
	if i := slices.Index(table, c); i >= 0 { // or the pool has closed
		table[i] = nil
		p.table.Store(&table)
		_ = c.mr.Close()
		p.pools.pinned.Give(p.chunkBytes())
	}
}

func (p *Pool) chunkBytes() int { return p.pools.size.InPages(chunkBuffers * p.bufferSize) }

func (p *Pool) grow() error {
	if err := p.pools.pinned.Pin(p.chunkBytes()); err != nil {
		return err
	}
	mr, err := p.pools.pd.AllocMR(p.chunkBytes(), p.access)
	if err != nil {
		p.pools.pinned.Give(p.chunkBytes())
		return err
	}
	table := slices.Clone(p.chunks())
	index := slices.Index(table, nil)
	if index < 0 {
		index, table = len(table), append(table, nil)
	}
	_, sparse := mr.(ibv.SparseMR)
	p.sparse.Store(sparse)
	p.generation++
	c := &chunk{mr: mr, free: chunkBuffers}
	for i := range c.buffers {
		b, start, end := &c.buffers[i], i*p.bufferSize+p.lead, (i+1)*p.bufferSize
		b.Buf, b.Key, b.chunk = mr.Bytes()[start:end:end], mr.LocalKey(), c
		b.id = (uint64(p.generation)<<32 | uint64(index*chunkBuffers+i)) & math.MaxInt64
		p.free = append(p.free, b)
	}
	table[index] = c
	p.table.Store(&table)
	p.size += chunkBuffers
	p.pools.sweeper.start()
	return nil
}

// shrink frees whole chunks of what went unused since the last call, down to
// floor buffers. It reports whether a later call might free more.
func (p *Pool) shrink(floor int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	unused, more := p.leastFree, p.discardUnused()
	for _, c := range p.chunks() {
		if c == nil || c.free < chunkBuffers || p.size-chunkBuffers < floor {
			continue
		}
		if unused -= chunkBuffers; unused < 0 {
			more = true
			break
		}
		p.withdraw(c)
		p.closeChunk(c)
	}
	p.leastFree = len(p.free)
	return more
}

// discardUnused gives back the pages of buffers that have been free since the last
// sweep, and reports whether others may follow.
func (p *Pool) discardUnused() (more bool) {
	for i, b := range p.free {
		switch mr, sparse := b.chunk.mr.(ibv.SparseMR); {
		case !sparse || !b.used:
		case i < p.leastFree:
			mr.Discard(int(b.id%chunkBuffers)*p.bufferSize, p.bufferSize)
			b.used = false
		default:
			more = true
		}
	}
	return more
}

// Lend keeps b's memory mapped until EndLoan, even if the pool closes. It fails
// if the pool has its share of buffers on loan.
func (p *Pool) Lend(b *Buffer) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lent >= p.maxLent {
		return false
	}
	p.lent++
	b.chunk.lent++
	return true
}

// EndLoan undoes Lend. After the pool has closed, b must not be touched again.
func (p *Pool) EndLoan(b *Buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lent--
	if b.chunk.lent--; p.closed && b.chunk.lent == 0 {
		_ = b.chunk.mr.Close()
	}
}

func (p *Pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, c := range p.chunks() {
		switch {
		case c == nil:
			continue
		case c.lent > 0:
			_ = c.mr.Deregister()
		default:
			_ = c.mr.Close()
		}
		p.pools.pinned.Give(p.chunkBytes())
	}
	p.table.Store(nil)
	p.free, p.size = nil, 0
}

// Usage returns the bytes in the pool, and how many of them are out.
func (p *Pool) Usage() stats.Usage {
	p.mu.Lock()
	defer p.mu.Unlock()
	return stats.Usage{Bytes: p.size * p.bufferSize, InUse: max(p.size-len(p.free), 0) * p.bufferSize}
}
