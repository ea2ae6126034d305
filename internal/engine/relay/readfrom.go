package relay

import (
	"io"
	"math"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// ReadFrom writes to conn what r gives until its EOF. own are conn's, or nil.
func ReadFrom(conn io.Writer, own Buffers, r io.Reader) (int64, error) {
	// A file's own WriteTo would drop what it has read and cannot write.
	_, isFile := r.(syscall.Conn)
	if source, ok := r.(io.WriterTo); ok && !isFile {
		return source.WriteTo(struct{ io.Writer }{conn})
	}
	in := inflow{conn: conn, own: own, r: r}
	source := r
	if in.limit, _ = r.(*io.LimitedReader); in.limit != nil {
		source = in.limit.R
	}
	if own != nil && in.allowed() >= minDirect {
		if in.socket = socketOf(source); in.socket != nil {
			in.attempt = in.tryRead
			return untilEOF(in.fromSocket)
		}
		in.stored = min(storedIn(source), in.allowed())
	}
	return untilEOF(in.fromStore)
}

// An inflow is one call of ReadFrom.
type inflow struct {
	conn io.Writer
	own  Buffers
	r    io.Reader
	// limit is r, if that is limited.
	limit *io.LimitedReader
	// stored is how many more bytes r should give without waiting for anybody.
	stored int64

	socket  *socket
	attempt func(fd uintptr) bool
	// An attempt reads n bytes into room or else scratch, or fails.
	room    Room
	scratch *buffers.Block
	n       int
	err     error
}

// allowed is how many more bytes r may give.
func (in *inflow) allowed() int64 {
	if in.limit != nil {
		return in.limit.N
	}
	return math.MaxInt64
}

// fromStore reads into the connection's memory for as long as r has bytes stored.
func (in *inflow) fromStore() (int, error) {
	var room Room
	if in.stored >= minDirect {
		room = in.own.Reserve(true)
	}
	if room == nil {
		n, err := copyOnce(in.conn, in.r)
		in.stored -= int64(n)
		return n, err
	}
	n, err := in.r.Read(room.Bytes())
	if in.stored -= int64(n); err != nil {
		// The next Read reports it, unless it was the memory that O_DIRECT refused.
		in.stored = 0
	}
	sent, err := room.Send(n)
	if sent < n {
		seekBack(in.r, n-sent)
	}
	return sent, err
}

// fromSocket holds no memory while the socket has nothing.
func (in *inflow) fromSocket() (int, error) {
	if in.allowed() <= 0 {
		return 0, errEnd
	}
	if in.socket.raw.Read(in.attempt) != nil {
		return copyOnce(in.conn, in.r) // for the error as Read gives it
	}
	if in.limit != nil {
		in.limit.N -= int64(in.n)
	}
	switch {
	case in.err != nil:
		return 0, in.err
	case in.room != nil:
		return in.room.Send(in.n)
	}
	defer in.scratch.Free()
	return in.conn.Write(in.scratch.Bytes[:in.n])
}

// tryRead reports false if the socket would block. It borrows from the connection
// only after a long read, since short ones share messages by way of Write.
func (in *inflow) tryRead(fd uintptr) bool {
	var into []byte
	if in.room = nil; in.n >= minDirect {
		in.room = in.own.Reserve(false)
	}
	if in.room != nil {
		into = in.room.Bytes()
	} else {
		in.scratch = buffers.GetBlock(buffers.MaxBlock)
		into = in.scratch.Bytes
	}
	n, err := in.socket.read(fd, into[:min(int64(len(into)), in.allowed())])
	if in.err = err; n > 0 {
		in.n = n
		return true
	}
	if in.room != nil {
		in.room.Cancel()
	} else {
		in.scratch.Free()
	}
	if err != nil {
		in.n = 0
	}
	return err != nil
}
