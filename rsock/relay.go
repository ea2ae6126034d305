package rsock

import (
	"io"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// ReadFrom writes what r gives until its EOF. While r blocks, no bytes are held
// back and no registered buffer is held. After an error a file, or any reader
// that can seek, stands at the first byte that was not written.
func (c *Conn) ReadFrom(r io.Reader) (n int64, err error) {
	w := struct{ io.Writer }{c}
	// A file's own WriteTo would drop what it has read and cannot write.
	_, isFile := r.(syscall.Conn)
	if source, ok := r.(io.WriterTo); ok && !isFile {
		n, err = source.WriteTo(w)
	} else {
		n, err = relay(w, r)
	}
	return n, c.result("readfrom", err)
}

// WriteTo writes the stream to w until its EOF. While w blocks, no registered
// buffer is held for it. What w does not take is read again next.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	n, err := relay(w, c)
	return n, c.result("writeto", err)
}

// relay is io.Copy, but hands r back the bytes that w did not take.
func relay(w io.Writer, r io.Reader) (int64, error) {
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

func (c *Conn) unread(data []byte) { c.engine().Unread(data) }
