package rsock

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
)

// A buffer is a piece of registered memory. It has one owner at a time: the
// pool, the device, a connection or a borrower.
type buffer struct {
	ibv.SGE
	chunk *chunk
	// id names the buffer in receive requests: its place in the pool's table,
	// under the generation of its chunk.
	id uint64
	// holder is the connection whose unread bytes are in it.
	holder atomic.Pointer[stream]
}

func (b *buffer) recvRequest() ibv.RecvRequest { return ibv.RecvRequest{ID: b.id, SGE: b.SGE} }

// A chunk is a memory region cut into buffers.
type chunk struct {
	mr         ibv.MR
	buffers    [chunkBuffers]buffer
	free, lent int
}

// A pool is a device's registered buffers for one use. It grows a chunk
// at a time, and the sweeper shrinks it.
type pool struct {
	device     *device
	access     ibv.Access
	bufferSize int
	// table finds a chunk by its index without a lock. It is copied on change.
	table atomic.Pointer[[]*chunk]

	mu         sync.Mutex
	free       []*buffer
	size, lent int
	// leastFree is the fewest free buffers since the last sweep.
	leastFree  int
	generation uint32
	closed     bool
}

func (p *pool) chunks() []*chunk {
	if table := p.table.Load(); table != nil {
		return *table
	}
	return nil
}

// lookup returns the buffer that a receive completion names, or nil.
func (p *pool) lookup(id uint64) *buffer {
	chunks, place := p.chunks(), uint32(id)
	if i := int(place / chunkBuffers); i < len(chunks) && chunks[i] != nil {
		if b := &chunks[i].buffers[place%chunkBuffers]; b.id == id {
			return b
		}
	}
	return nil
}

// get appends up to n buffers to into, growing the pool while it has fewer than
// limit. The error says why it could not grow.
func (p *pool) get(into []*buffer, n, limit int) ([]*buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	for len(p.free) < n && p.size < limit && err == nil {
		err = p.grow()
	}
	rest := max(len(p.free)-n, 0)
	for _, b := range p.free[rest:] {
		b.chunk.free--
		into = append(into, b)
	}
	clear(p.free[rest:])
	p.free = p.free[:rest]
	p.leastFree = min(p.leastFree, rest)
	return into, err
}

// getOne is get for a single buffer. It returns nil if there is none.
func (p *pool) getOne(limit int) *buffer {
	var one [1]*buffer
	_, _ = p.get(one[:0], 1, limit)
	return one[0]
}

func (p *pool) put(buffers ...*buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range buffers {
		b.chunk.free++
	}
	p.free = append(p.free, buffers...)
}

// putHeld is put for buffers that had a holder. Whoever finds one without its
// holder will find it free.
func (p *pool) putHeld(buffers []*buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range buffers {
		b.holder.Store(nil)
		b.chunk.free++
	}
	p.free = append(p.free, buffers...)
}

func (p *pool) chunkBytes() int { return p.device.size.inPages(chunkBuffers * p.bufferSize) }

func (p *pool) grow() error {
	d := p.device
	if err := d.memory.pin(p.chunkBytes()); err != nil {
		return err
	}
	mr, err := d.pd.AllocMR(p.chunkBytes(), p.access)
	if err != nil {
		d.memory.give(p.chunkBytes())
		return err
	}
	table := slices.Clone(p.chunks())
	index := slices.Index(table, nil)
	if index < 0 {
		index, table = len(table), append(table, nil)
	}
	p.generation++
	c := &chunk{mr: mr, free: chunkBuffers}
	for i := range c.buffers {
		b, start, end := &c.buffers[i], i*p.bufferSize, (i+1)*p.bufferSize
		b.Buf, b.Key, b.chunk = mr.Bytes()[start:end:end], mr.LocalKey(), c
		b.id = (uint64(p.generation)<<32 | uint64(index*chunkBuffers+i)) &^ sendBit
		p.free = append(p.free, b)
	}
	table[index] = c
	p.table.Store(&table)
	p.size += chunkBuffers
	d.sweeper.start()
	return nil
}

// shrink frees whole chunks of what went unused since the last call, down to
// floor buffers. It reports whether a later call might free more.
func (p *pool) shrink(floor int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	table, unused, more := slices.Clone(p.chunks()), p.leastFree, false
	for i, c := range table {
		if c == nil || c.free < chunkBuffers || p.size-chunkBuffers < floor {
			continue
		}
		if unused -= chunkBuffers; unused < 0 {
			more = true
			break
		}
		table[i] = nil
		p.free = slices.DeleteFunc(p.free, func(b *buffer) bool { return b.chunk == c })
		p.size -= chunkBuffers
		_ = c.mr.Close()
		p.device.memory.give(p.chunkBytes())
	}
	p.table.Store(&table)
	p.leastFree = len(p.free)
	return more
}

// lend records that the application holds b, unless it holds limit already.
func (p *pool) lend(b *buffer, limit int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lent >= limit {
		return false
	}
	p.lent++
	b.chunk.lent++
	return true
}

// endLoan undoes lend. After the pool has closed, b must not be touched again.
func (p *pool) endLoan(b *buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lent--
	if b.chunk.lent--; p.closed && b.chunk.lent == 0 {
		_ = b.chunk.mr.Close()
	}
}

// close frees the pool. Memory on loan stays mapped until it is returned.
func (p *pool) close() {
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
		p.device.memory.give(p.chunkBytes())
	}
	p.table.Store(nil)
	p.free, p.size = nil, 0
}

// usage returns the bytes in the pool, and how many of them are out.
func (p *pool) usage() (size, inUse int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size * p.bufferSize, max(p.size-len(p.free), 0) * p.bufferSize
}
