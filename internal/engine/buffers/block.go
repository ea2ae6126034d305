package buffers

import (
	"math/bits"
	"sync"
)

// Blocks come in eight sizes to each doubling, so none is over an eighth larger
// than was asked for.
const (
	minBlockBits, maxBlockBits = 9, 16
	minBlock, MaxBlock         = 1 << minBlockBits, 1 << maxBlockBits
	blockStepBits              = 3
)

// A Block is ordinary memory, recycled by its size.
type Block struct {
	Bytes []byte
	pool  *sync.Pool
}

var blockPools [(maxBlockBits-minBlockBits)<<blockStepBits + 1]sync.Pool

// GetBlock returns a block of at least size bytes, or else of MaxBlock.
func GetBlock(size int) *Block {
	last := min(max(size, minBlock), MaxBlock) - 1
	shift := bits.Len(uint(last)) - 1 - blockStepBits
	steps := last>>shift + 1
	pool := &blockPools[(shift+blockStepBits-minBlockBits-1)<<blockStepBits+steps]
	if b, ok := pool.Get().(*Block); ok {
		return b
	}
	return &Block{make([]byte, steps<<shift), pool}
}

// Free recycles b.
func (b *Block) Free() { b.pool.Put(b) }
