// Package relay builds ReadFrom, WriteTo and WriteBuffers for a connection.
//
// A copy uses the connection's own buffers while the other side is one that
// cannot keep them for long: a regular file, or a socket that is ready. Any other
// goes through ordinary memory. Either way, a failure loses no bytes in between.
package relay

import (
	"cmp"
	"errors"
	"io"
	"reflect"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

// minDirect is the length from which a copy costs more than a loan.
const minDirect = 8 << 10

// Buffers are a connection's own, as a copy may use them. Such loans are apart
// from the program's, and hold up no other call. Where a method gives nothing,
// the copy goes on to Read or Write, which also report any error.
type Buffers interface {
	// Reserve lends memory to send from. With wait, it waits as Write does.
	Reserve(wait bool) Room
	// AwaitBytes waits as Read does, and returns how many Take could give.
	AwaitBytes() int
	// Take is a Read that neither copies nor waits.
	Take() Taken
	// Unread puts bytes that Read or Take gave back in front.
	Unread(data []byte)
}

// A Room is memory that can be sent where it lies.
type Room interface {
	Bytes() []byte
	// Send ends the loan, and writes the first n bytes.
	Send(n int) (int, error)
	// Cancel ends it without waiting.
	Cancel()
}

// MaxTaken is the most slices in a Taken.
const MaxTaken = 8

// Taken is bytes that have been read, where they arrived.
type Taken interface {
	// Slices are each at most buffers.MaxBlock long.
	Slices() [][]byte
	Free()
}

// An End is embedded in a connection that a copy can look into. It adds no exported method.
type End struct {
	buffers Buffers
	conn    reflect.Value
}

// NewEnd returns the End to embed in *conn.
func NewEnd[T any](conn *T, b Buffers) End { return End{b, reflect.ValueOf(conn)} }

func (e *End) end() *End { return e }

type hasEnd interface{ end() *End }

// BuffersOf returns those of a connection with an End, or nil. A program's wrapper
// has none, even if it embeds one: they would bypass its Read and Write.
func BuffersOf(conn io.Writer) Buffers {
	if c, ok := conn.(hasEnd); ok {
		if value := reflect.ValueOf(conn); value.Kind() == reflect.Pointer && value.Pointer() == c.end().conn.Pointer() {
			return c.end().buffers
		}
	}
	return nil
}

// copyOnce passes on one Read of r, and hands r back the bytes that w did not take.
func copyOnce(w io.Writer, r io.Reader) (int, error) {
	scratch := buffers.GetBlock(buffers.MaxBlock)
	defer scratch.Free()
	n, readErr := r.Read(scratch.Bytes)
	if n <= 0 { // io.Copy too lets a reader pass on the -1 of a system call
		return 0, readError(readErr)
	}
	written, err := write(w, scratch.Bytes[:n])
	if written < n {
		rewind(r, scratch.Bytes[written:n])
	}
	if err != nil {
		return written, err
	}
	return written, readError(readErr)
}

// write holds w to its contract, as io.Copy does.
func write(w io.Writer, p []byte) (int, error) {
	n, err := w.Write(p)
	if n < 0 || n > len(p) {
		return 0, cmp.Or(err, errInvalidWrite)
	}
	if n < len(p) && err == nil {
		return n, io.ErrShortWrite
	}
	return n, err
}

var errInvalidWrite = errors.New("invalid write result")

// untilEOF repeats a step of a copy.
func untilEOF(step func() (int, error)) (total int64, err error) {
	for {
		n, err := step()
		if total += int64(n); err == errEnd { //nolint:errorlint // never wrapped
			return total, nil
		} else if err != nil {
			return total, err
		}
	}
}

// errEnd stands for the source's io.EOF, since a writer may fail with that too.
var errEnd = errors.New("the source has ended")

func readError(err error) error {
	if err == io.EOF { //nolint:errorlint // only a bare EOF is an end of stream
		return errEnd
	}
	return err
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
	case hasEnd:
		r.end().buffers.Unread(data)
		return true
	case io.Seeker:
		_, err := r.Seek(-int64(len(data)), io.SeekCurrent)
		return err == nil
	}
	return false
}
