package rsock

import (
	"io"
	"net"
	"os"
)

// Read returns the bytes that have arrived, waiting only if there are none. It
// gives io.EOF only after every byte that the peer wrote before closing.
func (c *Conn) Read(p []byte) (n int, err error) {
	c.readers.Lock()
	c.mu.Lock()
	if len(p) > 0 || c.closed {
		if err = c.awaitBytes(); err == nil {
			n = c.copyOut(p)
			c.consumed(n)
		}
	}
	c.mu.Unlock()
	c.readers.Unlock()
	if err != nil {
		return 0, c.opError("read", err)
	}
	return n, nil
}

// awaitBytes returns nil once the inbox has some.
func (c *stream) awaitBytes() error {
	for {
		switch {
		case c.closed:
			return net.ErrClosed
		case c.readDeadline.expired:
			return os.ErrDeadlineExceeded
		case c.recvLoan.out:
			return ErrBorrowed
		case !c.inbox.empty():
			return nil
		case c.finReceived:
			return io.EOF
		case c.phase == phaseEnded:
			return c.cause
		case c.readClosed:
			return io.EOF
		}
		c.wait(&c.reader)
	}
}

func (c *stream) copyOut(p []byte) (n int) {
	var emptied [pollBatch]*buffer
	buffers := emptied[:0]
	for n < len(p) && !c.inbox.empty() && len(buffers) < cap(buffers) {
		first := c.inbox.first()
		copied := copy(p[n:], first.data)
		n += copied
		if copied < len(first.data) {
			first.data = first.data[copied:]
		} else if done := c.inbox.pop(); done.buffer != nil {
			buffers = append(buffers, done.buffer)
		} else {
			c.inbox.freeBlock(done.block)
		}
	}
	if len(buffers) > 0 {
		c.releaseHeld(buffers...)
	}
	return n
}

func (c *stream) freePiece(p piece) {
	if p.buffer != nil {
		c.releaseHeld(p.buffer)
	} else {
		c.inbox.freeBlock(p.block)
	}
}

// ReadFrom writes what r gives until its EOF. While r blocks, no bytes are held
// back and no registered buffer is held.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	n, err := relay(struct{ io.Writer }{c}, r)
	return n, c.opError("readfrom", err)
}

// WriteTo writes the stream to w until its EOF. While w blocks, no registered
// buffer is held for it.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	n, err := relay(w, struct{ io.Reader }{c})
	return n, c.opError("writeto", err)
}

func relay(w io.Writer, r io.Reader) (int64, error) {
	scratch := largeBlocks.get()
	defer largeBlocks.put(scratch)
	return io.CopyBuffer(w, r, scratch.bytes)
}
