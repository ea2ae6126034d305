package relay

import (
	"io"
	"net"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// WriteTo writes to w what conn gives until its EOF. own are conn's, or nil.
func WriteTo(w io.Writer, conn io.Reader, own Buffers) (int64, error) {
	if own == nil {
		return untilEOF(func() (int, error) { return copyOnce(w, conn) })
	}
	out := outflow{w: w, conn: conn, own: own}
	return untilEOF(out.step)
}

// An outflow is one call of WriteTo.
type outflow struct {
	w    io.Writer
	conn io.Reader
	own  Buffers
	// pass is nil until there are enough bytes to ask what w is.
	pass func() (Taken, int, error)
}

// step holds no memory while the connection's path has nothing.
func (out *outflow) step() (int, error) {
	if out.own.AwaitBytes() < minDirect {
		return copyOnce(out.w, out.conn)
	}
	if out.pass == nil {
		out.pass = out.choosePass()
	}
	taken, n, err := out.pass()
	if taken == nil {
		return copyOnce(out.w, out.conn)
	}
	var room [MaxTaken]copied
	rest := room[:0]
	for _, slice := range skip(taken.Slices(), n) {
		block := buffers.GetBlock(len(slice))
		rest = append(rest, copied{block, append(block.Bytes[:0], slice...)})
	}
	taken.Free()
	more, err := out.finish(rest, err)
	return n + more, err
}

// copied is bytes in a block.
type copied struct {
	block *buffers.Block
	data  []byte
}

// finish waits for w to take the rest, unless err says that it has failed. What
// it does not take is read again next.
func (out *outflow) finish(rest []copied, err error) (total int, _ error) {
	for i := 0; i < len(rest) && err == nil; i++ {
		var n int
		n, err = write(out.w, rest[i].data)
		total, rest[i].data = total+n, rest[i].data[n:]
	}
	for i := len(rest) - 1; i >= 0; i-- {
		if len(rest[i].data) > 0 {
			out.own.Unread(rest[i].data)
		}
		rest[i].block.Free()
	}
	return total, err
}

// choosePass returns a way to take bytes and give w as many as need no wait. It
// takes none unless w is known to keep them only briefly.
func (out *outflow) choosePass() func() (Taken, int, error) {
	if socket := socketOf(out.w); socket != nil {
		return func() (taken Taken, n int, err error) {
			// If the function is not called, Write will say why.
			_ = socket.raw.Write(func(fd uintptr) bool {
				if taken = out.own.Take(); taken != nil {
					n, err = socket.write(fd, taken.Slices())
				}
				return true
			})
			return taken, n, err
		}
	}
	var give func(net.Buffers) (int, error)
	if other := BuffersOf(out.w); other != nil {
		give = func(slices net.Buffers) (int, error) { return sendNow(other, slices) }
	} else if file, _ := regularFile(out.w); file != nil {
		give = func(slices net.Buffers) (int, error) {
			n, err := slices.WriteTo(out.w)
			return int(n), err
		}
	}
	return func() (taken Taken, n int, err error) {
		if give != nil {
			taken = out.own.Take()
		}
		if taken != nil {
			var own [MaxTaken][]byte // net.Buffers consumes its slices
			n, err = give(append(own[:0], taken.Slices()...))
		}
		return taken, n, err
	}
}

// sendNow copies slices to a connection for as long as it has room.
func sendNow(to Buffers, slices net.Buffers) (total int, err error) {
	for len(slices) > 0 && err == nil {
		room := to.Reserve(false)
		if room == nil {
			break
		}
		n, _ := slices.Read(room.Bytes())
		n, err = room.Send(n)
		total += n
	}
	return total, err
}

// skip drops the first n bytes of slices, which it changes.
func skip(slices [][]byte, n int) [][]byte {
	for len(slices) > 0 && n >= len(slices[0]) {
		n, slices = n-len(slices[0]), slices[1:]
	}
	if len(slices) > 0 {
		slices[0] = slices[0][n:]
	}
	return slices
}
