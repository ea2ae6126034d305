//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"math/bits"
	"time"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// maxDepth bounds outstanding READs: librdmacm gives 255 a meaning of its own.
const maxDepth = 254

func mtuBytes(code int32) int {
	if code < abi.IBV_MTU_256 || code > abi.IBV_MTU_4096 {
		return 0
	}
	return 128 << code
}

func mtuCode(size int) (int32, error) {
	for code := int32(abi.IBV_MTU_256); code <= abi.IBV_MTU_4096; code++ {
		if mtuBytes(code) == size {
			return code, nil
		}
	}
	return 0, invalid("MTU %d is not 256, 512, 1024, 2048 or 4096", size)
}

// ackTimeoutCode rounds up to 4.096 µs times 2^code. Code 0 waits for ever.
func ackTimeoutCode(timeout time.Duration) uint8 {
	if timeout <= 0 {
		return 0
	}
	return uint8(min(max(1, bits.Len64(uint64(timeout-1)/4096)), 31))
}

// rnrDelays are those of codes 1 to 31, in units of 10 µs. Code 0 is the
// longest, 655.36 ms.
var rnrDelays = [...]time.Duration{
	1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768,
	1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
}

func rnrDelayCode(delay time.Duration) uint8 {
	for i, units := range rnrDelays {
		if delay > 0 && delay <= units*10*time.Microsecond {
			return uint8(i + 1)
		}
	}
	return 0
}

// lowerInline is the next inline size to ask for: the power of two below, and
// in the end none.
func lowerInline(size uint32) uint32 {
	if size <= 16 {
		return 0
	}
	return 1 << (bits.Len32(size-1) - 1)
}
