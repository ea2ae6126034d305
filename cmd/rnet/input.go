package main

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
)

const (
	chunkSize = 256 << 10
	// maxKept is more than a connection takes while its peer does not read.
	maxKept = 32 << 20
)

// An input is what cat sends. Until commit it keeps what it has sent, so that
// it can start again for another peer.
type input struct {
	// start begins the reading, which no call can interrupt.
	start func()
	// chunks is closed at the end, and err is then set. Taking a chunk gives the
	// previous one back.
	chunks chan []byte
	err    error

	// commit ends the keeping. Any goroutine may call it.
	commit    func()
	committed atomic.Bool
	kept      []byte
}

func newInput(src io.Reader, onCommit func()) *input {
	in := &input{chunks: make(chan []byte)}
	in.start = sync.OnceFunc(func() { go in.read(src) })
	in.commit = sync.OnceFunc(func() { in.committed.Store(true); onCommit() })
	return in
}

func (in *input) read(src io.Reader) {
	defer close(in.chunks)
	for buf, spare := make([]byte, chunkSize), make([]byte, chunkSize); ; {
		n, err := src.Read(buf)
		if n > 0 {
			in.chunks <- buf[:n]
			buf, spare = spare, buf
		}
		if errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			in.err = err
			return
		}
	}
}

var errAbandoned = errors.New("the connection was given up")

// sendTo writes the input from its start. Calls must not overlap.
func (in *input) sendTo(w io.Writer, abandon <-chan struct{}) (sent int64, err error) {
	in.start()
	for chunk, more := in.kept, true; more; {
		if len(chunk) > 0 {
			n, err := w.Write(chunk)
			if sent += int64(n); err != nil {
				return sent, err
			}
		}
		select {
		case chunk, more = <-in.chunks:
			in.keep(chunk)
		case <-abandon:
			return sent, errAbandoned
		}
	}
	return sent, in.err
}

func (in *input) keep(chunk []byte) {
	if len(in.kept)+len(chunk) > maxKept {
		in.commit()
	}
	if in.committed.Load() {
		in.kept = nil
	} else {
		in.kept = append(in.kept, chunk...)
	}
}
