package stream

import (
	"slices"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// unchargedBlock is the largest block that the budget does not count. Such
// blocks are few: each needs a nearly empty inbox, or a registered buffer before it.
const unchargedBlock = 2 << 10

// A piece is a run of unread bytes, in a registered buffer or else a block.
type piece struct {
	data   []byte
	buffer *buffers.Buffer
	block  *buffers.Block
}

// An inbox holds a connection's unread bytes in order. Empty, it holds nothing.
type inbox struct {
	pieces []piece
	head   int
	// memory is charged for blocks.
	memory *buffers.Budget
}

func (in *inbox) empty() bool { return in.head == len(in.pieces) }

func (in *inbox) first() *piece { return &in.pieces[in.head] }

// push adds an empty piece to the end, for the caller to fill in.
func (in *inbox) push() *piece {
	if len(in.pieces) == cap(in.pieces) && in.head > len(in.pieces)/2 {
		n := copy(in.pieces, in.pieces[in.head:])
		clear(in.pieces[n:])
		in.pieces, in.head = in.pieces[:n], 0
	}
	in.pieces = append(in.pieces, piece{})
	return &in.pieces[len(in.pieces)-1]
}

// add copies data to the end, so that small messages cost only their bytes.
// Blocks grow with unread, the bytes in the whole inbox, and so stay few.
func (in *inbox) add(data []byte, unread int) {
	for len(data) > 0 {
		var last *piece
		if !in.empty() {
			last = &in.pieces[len(in.pieces)-1]
		}
		if afterBlock := last != nil && last.block != nil; !afterBlock || len(last.data) == cap(last.data) {
			size := len(data)
			if afterBlock {
				size = max(size, unread/2)
			}
			last = in.push()
			last.block = in.charge(buffers.GetBlock(size))
			last.data = last.block.Bytes[:0]
		}
		n := min(len(data), cap(last.data)-len(last.data))
		last.data, data = append(last.data, data[:n]...), data[n:]
	}
}

// charge counts a new block against the budget, until freeBlock.
func (in *inbox) charge(b *buffers.Block) *buffers.Block {
	if len(b.Bytes) > unchargedBlock {
		in.memory.Charge(len(b.Bytes))
	}
	return b
}

// copyOf returns a piece that holds data, at most buffers.MaxBlock bytes.
func (in *inbox) copyOf(data []byte) piece {
	b := in.charge(buffers.GetBlock(len(data)))
	return piece{data: append(b.Bytes[:0], data...), block: b}
}

func (in *inbox) freeBlock(b *buffers.Block) {
	if len(b.Bytes) > unchargedBlock {
		in.memory.Give(len(b.Bytes))
	}
	b.Free()
}

// compact moves the last few bytes out of a large block.
func (in *inbox) compact() {
	if len(in.pieces)-in.head != 1 {
		return
	}
	if p := *in.first(); p.block != nil && len(p.block.Bytes) > 4*max(len(p.data), unchargedBlock/2) {
		*in.first() = in.copyOf(p.data)
		in.freeBlock(p.block)
	}
}

// pop removes the first piece. The caller frees what it lies in.
func (in *inbox) pop() piece {
	p := *in.first()
	in.drop()
	return p
}

func (in *inbox) drop() {
	*in.first() = piece{}
	if in.head++; in.empty() {
		in.pieces, in.head = in.pieces[:0], 0
	}
}

// unpop puts a piece back in front.
func (in *inbox) unpop(p piece) {
	if in.head == 0 {
		in.pieces, in.head = slices.Insert(in.pieces, 0, piece{}), 1
	}
	in.head--
	*in.first() = p
}

// spill moves every byte out of registered memory, and calls free for each
// buffer. Blocks are repacked too, so no gaps pile up between them.
func (in *inbox) spill(unread int, free func(*buffers.Buffer)) (moved int) {
	pieces := in.pieces[in.head:]
	kept := slices.IndexFunc(pieces, func(p piece) bool { return p.buffer != nil })
	if kept < 0 {
		return 0
	}
	moving := slices.Clone(pieces[kept:])
	clear(pieces[kept:])
	in.pieces = in.pieces[:in.head+kept]
	for _, p := range moving {
		in.add(p.data, unread)
		if p.buffer == nil {
			in.freeBlock(p.block)
			continue
		}
		moved += len(p.data)
		free(p.buffer)
	}
	return moved
}
