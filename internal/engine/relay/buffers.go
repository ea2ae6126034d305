package relay

import (
	"os"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// WriteBuffers passes the slices to write, the small ones joined.
func WriteBuffers(slices [][]byte, write func([]byte) (int, error)) (total int64, err error) {
	scratch := buffers.GetBlock(buffers.MaxBlock)
	defer scratch.Free()
	for {
		var next []byte
		next, slices = pack(scratch.Bytes[:0], slices)
		n, err := write(next)
		if call, ok := err.(*os.SyscallError); ok { //nolint:errorlint // write made it
			call.Syscall = "writev"
		}
		if total += int64(n); err != nil || len(slices) == 0 {
			return total, err
		}
	}
}

// pack joins the leading slices that fit in scratch, or returns the first alone,
// as it does one that faults.
func pack(scratch []byte, slices [][]byte) (next []byte, others [][]byte) {
	if len(slices) == 1 || len(slices) > 1 && len(slices[0])+len(slices[1]) > cap(scratch) {
		return slices[0], slices[1:]
	}
	for len(slices) > 0 && len(scratch)+len(slices[0]) <= cap(scratch) {
		n, ok := guarded.Copy(scratch[len(scratch):cap(scratch)], slices[0])
		switch {
		case ok:
			scratch, slices = scratch[:len(scratch)+n], slices[1:]
		case len(scratch) > 0:
			return scratch, slices
		default:
			return slices[0], slices[1:]
		}
	}
	return scratch, slices
}
