package rsock

import (
	"fmt"
	"net"
	"runtime"

	"github.com/rsock-go/rnet/internal/engine/wire"
)

// loanShare keeps loans to a quarter of the buffers that a direction can spare.
// Past it they come from ordinary memory, so borrowers starve nobody.
const loanShare = 4

// A loan is the memory that Borrow handed out, or the piece that Peek took from
// the front of the inbox.
type loan struct {
	out    bool
	serial uint64
	piece
}

func (l *loan) end() piece {
	p := l.piece
	l.out, l.piece = false, piece{}
	return p
}

// A SendBuffer is memory on loan from [Conn.Borrow].
type SendBuffer struct {
	// Bytes is the caller's to fill, and must not be touched after Commit.
	Bytes  []byte
	conn   *Conn
	serial uint64
}

// Borrow waits as Write does until the peer has room, and returns a buffer of
// at most that room and one segment. Where the device sends from registered
// memory, what the caller puts there is not copied.
//
// One buffer may be out at a time. The caller must Commit it, even after Close.
// Bytes is valid only while the SendBuffer or the Conn is reachable.
func (c *Conn) Borrow() (SendBuffer, error) {
	defer runtime.KeepAlive(c)
	c.writers.Lock()
	c.mu.Lock()
	defer c.endWrite()
	loan := &c.sendLoan
	for {
		err := c.writeError()
		if err == nil && loan.out {
			err = ErrBorrowed
		}
		if err != nil {
			return SendBuffer{}, c.opError("write", err)
		}
		if c.phase == phaseOpen && c.writable() && c.lendSendBuffer() {
			break
		}
		c.waitToSend()
	}
	size := min(len(loan.data), c.maxPayload, c.sendWindow.Room())
	loan.data, loan.out = loan.data[:size:size], true
	loan.serial++
	return SendBuffer{loan.data, c, loan.serial}, nil
}

// lendSendBuffer finds the memory for a loan, or reports that it has to wait.
func (c *stream) lendSendBuffer() bool {
	if d := c.device; !d.attr.CopiesOnPost {
		b, stuck := c.sendBuffer(true)
		switch {
		case b == nil && !stuck:
			return false
		case b == nil:
		case d.sends.lend(b, d.size.sendBuffers/loanShare):
			c.sendLoan.piece = piece{data: b.Buf[wire.HeaderSize:], buffer: b}
			return true
		default:
			d.sends.release(b)
		}
	}
	block := getBlock(maxBlock)
	c.sendLoan.piece = piece{data: block.bytes, block: block}
	return true
}

// Commit ends the loan and writes Bytes[:n], as a Write at this moment would.
// It waits only if other writes have taken the room meanwhile. Commit(0) just
// returns the buffer. Only an n out of range leaves the loan standing.
func (b SendBuffer) Commit(n int) (int, error) {
	c := b.conn
	if c == nil {
		return 0, ErrReturned
	}
	defer runtime.KeepAlive(c)
	c.writers.Lock()
	c.mu.Lock()
	defer c.endWrite()
	loan := &c.sendLoan
	if err := loan.check(b.serial, n); err != nil {
		return 0, c.opError("write", err)
	}
	p := loan.end()
	if p.buffer != nil && c.sendInPlace(p.buffer, n) {
		c.device.sends.endLoan(p.buffer)
		return n, nil
	}
	defer c.freeSendLoan(p)
	n, err := c.write(p.data[:n])
	return n, c.opError("write", err)
}

func (c *stream) freeSendLoan(p piece) {
	if p.buffer == nil {
		p.block.free()
		return
	}
	c.device.sends.endLoan(p.buffer)
	c.device.sends.release(p.buffer)
}

func (c *stream) sendInPlace(b *buffer, n int) bool {
	if n <= c.maxShort || c.phase != phaseOpen || c.writeError() != nil {
		return false
	}
	if c.staged != nil {
		c.sendStaged()
	}
	if c.phase != phaseOpen || n > c.sendWindow.Room() || !c.canSendData() {
		return false
	}
	c.sendWindow.Spend(n)
	c.enqueueBuffer(b, n, true)
	return true
}

func (l *loan) check(serial uint64, n int) error {
	switch {
	case !l.out || l.serial != serial:
		return ErrReturned
	case n < 0 || n > len(l.data):
		return fmt.Errorf("count %d is outside the %d bytes on loan", n, len(l.data))
	}
	return nil
}

// A RecvBuffer is received bytes on loan from [Conn.Peek].
type RecvBuffer struct {
	// Bytes is never empty, and must not be touched after Release. On shared
	// memory a misbehaving peer can change it while it is being read.
	Bytes  []byte
	conn   *Conn
	serial uint64
}

// Peek waits as Read does, and returns the next bytes of the stream where they
// lie. Until they are released, Read and Peek fail with ErrBorrowed.
//
// The caller must Release them, even after Close. Bytes is valid only while the
// RecvBuffer or the Conn is reachable.
func (c *Conn) Peek() (RecvBuffer, error) {
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reading = true
	err := c.awaitBytes()
	if c.reading = false; err != nil {
		return RecvBuffer{}, c.opError("read", err)
	}
	if !c.lendFirst() {
		c.spill()
	}
	loan := &c.recvLoan
	loan.piece, loan.out = c.inbox.pop(), true
	loan.serial++
	return RecvBuffer{loan.data[:len(loan.data):len(loan.data)], c, loan.serial}, nil
}

// Release ends the loan and consumes Bytes[:n]. The rest is read again next.
// Only an n out of range leaves the loan standing.
func (b RecvBuffer) Release(n int) error {
	c := b.conn
	if c == nil {
		return ErrReturned
	}
	defer runtime.KeepAlive(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.recvLoan.check(b.serial, n); err != nil {
		return c.opError("read", err)
	}
	if c.putBack(c.recvLoan.end(), n); c.closed {
		return c.opError("read", net.ErrClosed)
	}
	c.consumed(n)
	return nil
}
