// Package relay builds ReadFrom, WriteTo and WriteBuffers from a connection's
// Read and Write, so that a failure loses none of the bytes in between.
package relay

import (
	"io"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// An Unreader takes back at most buffers.MaxBlock bytes that its Read gave.
type Unreader interface{ Unread(data []byte) }

// A Source is embedded in a connection that can be rewound. It adds no exported method.
type Source struct{ unreader Unreader }

// NewSource returns the Source of a connection.
func NewSource(u Unreader) Source { return Source{u} }

func (s Source) unread(data []byte) { s.unreader.Unread(data) }

// ReadFrom writes to conn what r gives until its EOF.
func ReadFrom(conn io.Writer, r io.Reader) (int64, error) {
	w := struct{ io.Writer }{conn}
	// A file's own WriteTo would drop what it has read and cannot write.
	_, isFile := r.(syscall.Conn)
	if source, ok := r.(io.WriterTo); ok && !isFile {
		return source.WriteTo(w)
	}
	return Copy(w, r)
}

// Copy is io.Copy, but hands r back the bytes that w did not take.
func Copy(w io.Writer, r io.Reader) (int64, error) {
	scratch := buffers.GetBlock(buffers.MaxBlock)
	defer scratch.Free()
	return io.CopyBuffer(rewinder{w, r}, struct{ io.Reader }{r}, scratch.Bytes)
}

// A rewinder hands back to source what its writer does not take.
type rewinder struct {
	io.Writer
	source io.Reader
}

func (w rewinder) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if n < len(p) {
		rewind(w.source, p[max(n, 0):])
	}
	return n, err
}

// rewind makes r give data again, and reports whether it can.
func rewind(r io.Reader, data []byte) bool {
	switch r := r.(type) {
	case *io.LimitedReader:
		if !rewind(r.R, data) {
			return false
		}
		r.N += int64(len(data))
		return true
	case interface{ unread([]byte) }:
		r.unread(data)
		return true
	case io.Seeker:
		_, err := r.Seek(-int64(len(data)), io.SeekCurrent)
		return err == nil
	}
	return false
}
