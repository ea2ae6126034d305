package rsock

import (
	"math/bits"
	"sync"
)

// Blocks come in eight sizes to each doubling, so none is over an eighth larger
// than was asked for.
const (
	minBlockBits, maxBlockBits = 9, 15
	minBlock, maxBlock         = 1 << minBlockBits, 1 << maxBlockBits
	blockStepBits              = 3
)

// A block is ordinary memory, recycled by its size.
type block struct {
	bytes []byte
	pool  *sync.Pool
}

var blockPools [(maxBlockBits-minBlockBits)<<blockStepBits + 1]sync.Pool

// getBlock returns a block of at least size bytes, or else of maxBlock.
func getBlock(size int) *block {
	last := min(max(size, minBlock), maxBlock) - 1
	shift := bits.Len(uint(last)) - 1 - blockStepBits
	steps := last>>shift + 1
	pool := &blockPools[(shift+blockStepBits-minBlockBits-1)<<blockStepBits+steps]
	if b, ok := pool.Get().(*block); ok {
		return b
	}
	return &block{make([]byte, steps<<shift), pool}
}

func (b *block) free() { b.pool.Put(b) }
