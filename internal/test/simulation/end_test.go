package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/rsock"
)

// noise is what every end writes, each from an offset of its own.
var noise = testbed.Bytes(1, 4<<20)

// An end plays one side of a connection and records what it saw.
type end struct {
	talk *talk
	plan endPlan
	peer *end
	conn atomic.Pointer[rsock.Conn]
	// finished says that CloseWrite or Close has been called.
	finished atomic.Bool

	written, read               int
	writeErr, readErr, closeErr error
	closeOnce                   sync.Once
	closeTook                   time.Duration
	writeDice, readDice         dice
	done                        bool
}

func (e *end) stream() []byte { return noise[e.plan.seed%uint64(len(noise)/2):] }

func (e *end) errorf(format string, args ...any) {
	e.talk.errorf("host %d: %s", e.plan.host, fmt.Sprintf(format, args...))
}

func (e *end) run(c *rsock.Conn) {
	if e.conn.Swap(c) != nil {
		e.errorf("one dial was accepted twice")
	}
	e.writeDice, e.readDice = newDice(e.plan.seed, 2), newDice(e.plan.seed, 3)
	_ = c.SetNoDelay(!e.plan.nagle)
	var cutter sync.WaitGroup
	var cutAt time.Time
	if e.plan.cutAfter > 0 {
		cutter.Go(func() {
			time.Sleep(e.plan.cutAfter)
			cutAt = time.Now()
			if e.plan.reset {
				_ = c.SetLinger(0)
			}
			e.close()
		})
	}
	e.converse()
	freedAt := time.Now()
	cutter.Wait()
	if !cutAt.IsZero() && !e.plan.naps && e.plan.stall == 0 && e.talk.plan.rest == 0 && freedAt.After(cutAt) {
		e.errorf("Close freed the blocked calls only after %v", freedAt.Sub(cutAt))
	}
	e.close()
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		e.errorf("Read after Close: %v", err)
	}
	e.done = true
}

func (e *end) converse() {
	plan, toEOF := e.talk.plan, len(noise)/2
	var writer sync.WaitGroup
	defer writer.Wait()
	switch plan.pattern {
	case halfClose:
		writer.Go(func() {
			e.write(e.plan.size)
			e.finished.Store(true)
			_ = e.conn.Load().CloseWrite() // if it fails, the peer misses its EOF
		})
		e.readUpTo(toEOF)
	case exchange:
		writer.Go(func() { e.write(e.plan.size) })
		e.readUpTo(e.peer.plan.size)
	case oneWay:
		if e.write(e.plan.size); e.peer.plan.size > 0 {
			e.readUpTo(toEOF)
		}
	case stoppedReader:
		if e.plan.size > 0 {
			e.writeUntilHeldBack()
			return
		}
		host := e.talk.world.hosts[e.plan.host]
		host.Pause()
		time.Sleep(5 * time.Second)
		host.Resume()
		e.readUpTo(toEOF)
	case pingPong:
		for round := 1; round <= plan.rounds && e.readErr == nil && e.writeErr == nil; round++ {
			if e == e.talk.ends[0] {
				time.Sleep(plan.rest)
				e.write(e.plan.size)
			}
			if e.readUpTo(round * e.peer.plan.size); e == e.talk.ends[1] {
				e.write(e.plan.size)
			}
		}
	}
}

func (e *end) close() {
	e.closeOnce.Do(func() {
		e.finished.Store(true)
		start := time.Now()
		e.closeErr = e.conn.Load().Close()
		e.closeTook = time.Since(start)
	})
}

// attempt makes one call, under a deadline if the plan has them. A timeout is
// no error, and makes the next deadline longer.
func (e *end) attempt(d dice, timeouts *int, setDeadline func(time.Time) error, call func() error) error {
	tick := e.talk.world.tick()
	if e.plan.naps && d.oneIn(4) {
		time.Sleep(d.wait(4 * tick))
	}
	if !e.plan.deadlines {
		return call()
	}
	deadline := time.Now().Add((d.wait(2*tick) - tick/16) << min(*timeouts, 16))
	_ = setDeadline(deadline)
	err := call()
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		*timeouts = 0
		return err
	}
	if late := time.Since(deadline); late < 0 {
		e.errorf("timed out %v before the deadline", -late)
	}
	*timeouts++
	return nil
}

func (e *end) write(size int) {
	d, timeouts := e.writeDice, 0
	for goal := e.written + size; e.written < goal && e.writeErr == nil; {
		data := e.stream()[e.written:][:min(d.upTo(e.plan.maxWrite), goal-e.written)]
		e.writeErr = e.attempt(d, &timeouts, e.conn.Load().SetWriteDeadline, func() error {
			n, err := e.writeOnce(d, data)
			e.written += n
			return err
		})
	}
}

func (e *end) writeUntilHeldBack() {
	_ = e.conn.Load().SetWriteDeadline(time.Now().Add(time.Second))
	if e.write(e.plan.size); errors.Is(e.writeErr, os.ErrDeadlineExceeded) {
		e.writeErr = nil
	}
}

func (e *end) writeOnce(d dice, data []byte) (int, error) {
	c := e.conn.Load()
	if e.plan.loans && d.oneIn(2) {
		loan, err := c.Borrow()
		if err != nil {
			return 0, err
		}
		e.napOnLoan(d)
		return loan.Commit(copy(loan.Bytes, data))
	}
	// The engine must be done with the caller's memory when it returns.
	data = bytes.Clone(data)
	defer clear(data)
	if split := d.IntN(len(data)); d.oneIn(8) {
		n, err := c.WriteBuffers([][]byte{data[:split], data[split:]})
		return int(n), err
	}
	n, err := c.Write(data)
	if err == nil && n != len(data) {
		e.errorf("Write took %d of %d bytes without an error", n, len(data))
	}
	return n, err
}

func (e *end) napOnLoan(d dice) {
	if e.plan.naps && d.oneIn(4) {
		time.Sleep(d.wait(8 * e.talk.world.tick()))
	}
}

// readUpTo reads until it has total bytes in all, or an error.
func (e *end) readUpTo(total int) {
	if e.read == 0 {
		time.Sleep(e.plan.stall)
	}
	d, timeouts := e.readDice, 0
	buf := make([]byte, min(e.plan.maxRead, total-e.read))
	for e.read < total && e.readErr == nil {
		into := buf[:min(d.upTo(len(buf)), total-e.read)]
		e.readErr = e.attempt(d, &timeouts, e.conn.Load().SetReadDeadline, func() error {
			n, err := e.readOnce(d, into)
			if err == nil && (n == 0 || !bytes.Equal(into[:n], e.peer.stream()[e.read:][:n])) {
				e.errorf("read %d wrong bytes at offset %d", n, e.read)
				return errWrongBytes
			}
			e.read += n
			return err
		})
	}
	if errors.Is(e.readErr, io.EOF) && !e.peer.finished.Load() {
		e.errorf("EOF before the peer closed")
	}
}

var errWrongBytes = errors.New("wrong bytes")

func (e *end) readOnce(d dice, into []byte) (int, error) {
	c := e.conn.Load()
	if !e.plan.loans || d.oneIn(2) {
		return c.Read(into)
	}
	loan, err := c.Peek()
	if err != nil {
		return 0, err
	}
	e.napOnLoan(d)
	n := copy(into, loan.Bytes)
	return n, loan.Release(n)
}
