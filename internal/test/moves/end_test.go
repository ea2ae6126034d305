package moves

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// maxBytes bounds what an end writes.
const maxBytes = 40000

// texts are what ends write. In the second, every other byte could be a cut's marker.
var texts = func() [2][]byte {
	random, twoValued := testbed.Bytes(1, 2*maxBytes), testbed.Bytes(2, 2*maxBytes)
	for i, b := range twoValued {
		twoValued[i] = -(b & 1)
	}
	return [2][]byte{random, twoValued}
}()

// An end is the program at one end of a talk.
type end struct {
	endPlan
	talk   *talk
	host   int
	peer   *end
	conn   *anchor.Conn
	handle *anchor.Handle
	text   []byte

	// These are the writer's.
	writeDice          dice
	written            atomic.Int64
	writeErr, closeErr error
	// These are the reader's.
	readDice              dice
	read                  int
	readErr               error
	sawEOF, corrupt       bool
	longestPause          time.Duration
	reads, refusals       int
	detached, peerHadLeft bool
	detachErr             error

	// left says that the program has begun to end its direction, with leftAt bytes written.
	left   atomic.Bool
	leftAt atomic.Int64

	mu sync.Mutex
	// offers are the calls whose bytes the peer has not all read. The end of the stream counts as a byte.
	offers []offer
}

type offer struct {
	upTo int
	at   time.Time
}

func newEnd(t *talk, host int, conn *anchor.Conn) *end {
	plan := t.plan.ends[host]
	return &end{
		endPlan: plan, talk: t, host: host, conn: conn, handle: conn.HandOver(), text: texts[plan.seed%2][plan.seed%maxBytes:],
		writeDice: newDice(plan.seed, 2), readDice: newDice(plan.seed, 3),
	}
}

func (e *end) String() string {
	s := e.conn.Stats()
	return fmt.Sprintf("wrote %d (%v), read %d (%v, EOF %v), closed (%v), longest pause %v; TCP sent %d and received %d, %d moves (%s), why: %v; detached %v (%v)",
		e.written.Load(), e.writeErr, e.read, e.readErr, e.sawEOF, e.closeErr, e.longestPause,
		s.TCPBytesSent, s.TCPBytesReceived, s.Moves, s.LastMove, e.conn.Why(), e.detached, e.detachErr)
}

func (e *end) leave() {
	if written := e.written.Load(); !e.left.Swap(true) {
		e.leftAt.Store(written)
	}
}

// promised is what must come before an EOF. A Write that an exit has cut short promises nothing.
func (e *end) promised() int {
	if e.talk.w.hosts[e.host].exited.Load() {
		return int(e.leftAt.Load())
	}
	return int(e.written.Load())
}

func (e *end) run() {
	_ = e.handle.SetNoDelay(!e.nagle)
	var calls sync.WaitGroup
	defer calls.Wait()
	if e.cutAfter > 0 {
		calls.Go(func() { e.converse(&calls) })
		time.Sleep(e.cutAfter)
	} else {
		e.converse(&calls)
	}
	e.leave()
	e.offer(maxBytes + 1)
	switch e.ending {
	case exit:
		e.talk.w.exit(e.host)
		return
	case reset:
		_ = e.handle.SetLinger(0)
	default:
	}
	e.closeErr = errors.Join(e.closeErr, e.handle.Close())
}

// converse may leave a reader among calls.
func (e *end) converse(calls *sync.WaitGroup) {
	plan := e.talk.plan
	for round := 1; round <= plan.rounds; round++ {
		last, read := round == plan.rounds, make(chan struct{})
		calls.Go(func() {
			defer close(read)
			if round == 1 {
				time.Sleep(e.stall)
			}
			e.readUpTo(round * e.peer.size)
		})
		if plan.pingPong && e.host == 1 {
			<-read
		}
		if e.writeUpTo(round * e.size); e.writeErr != nil || last && e.abrupt() {
			return
		}
		if last && e.ending == halfClose {
			e.leave()
			e.offer(maxBytes + 1)
			e.closeErr = e.handle.CloseWrite()
		}
		if <-read; e.readErr != nil || e.sawEOF {
			return
		}
		if !last {
			time.Sleep(e.talk.w.rest)
		}
	}
	if e.ending == halfClose {
		e.readUpTo(maxBytes + 1)
	}
}

func (e *end) offer(upTo int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.offers = append(e.offers, offer{upTo, time.Now()})
}

// sinceOffer returns how long ago the byte at offset was first given to a call.
func (e *end) sinceOffer(offset int) time.Duration {
	e.mu.Lock()
	defer e.mu.Unlock()
	for len(e.offers) > 0 && e.offers[0].upTo <= offset {
		e.offers = e.offers[1:]
	}
	if len(e.offers) == 0 {
		return 0
	}
	return time.Since(e.offers[0].at)
}

// prepare may nap, and sets the deadline of a call. That grows with the calls
// that have timed out in a row, so that a long wait takes few.
func (e *end) prepare(d dice, timeouts int, setDeadline func(time.Time) error) {
	defer e.talk.w.step()
	tick := e.talk.w.tick()
	if e.naps && timeouts == 0 && d.oneIn(3) {
		time.Sleep(d.wait(4 * tick))
	}
	if e.deadlines {
		_ = setDeadline(pick(d, time.Time{}, time.Now(), time.Now().Add(d.wait(4*tick)<<min(2*timeouts, 16))))
	}
}

func (e *end) writeUpTo(total int) {
	for timeouts := 0; e.writeErr == nil && int(e.written.Load()) < total; {
		e.prepare(e.writeDice, timeouts, e.handle.SetWriteDeadline)
		from := int(e.written.Load())
		to := min(total, from+e.writeDice.upTo(e.maxWrite))
		e.offer(to)
		n, err := e.writeOnce(e.text[from:to])
		e.written.Add(int64(n))
		if timeouts++; !errors.Is(err, os.ErrDeadlineExceeded) {
			timeouts, e.writeErr = 0, err
		}
	}
}

func (e *end) writeOnce(p []byte) (int, error) {
	switch d := e.writeDice; {
	case e.loans && d.oneIn(2):
		b, err := e.handle.Borrow()
		if err != nil {
			return 0, err
		}
		return b.Commit(copy(b.Bytes, p))
	case e.loans && d.oneIn(2): // as ReadFrom does
		if room := relay.BuffersOf(e.handle).Reserve(true); room != nil {
			return room.Send(copy(room.Bytes(), p))
		}
	case d.oneIn(5):
		split := d.IntN(len(p) + 1)
		n, err := e.handle.WriteBuffers([][]byte{p[:split], p[split:]})
		return int(n), err
	}
	return e.handle.Write(p)
}

func (e *end) readUpTo(total int) {
	var began time.Time
	buffer := make([]byte, min(e.maxRead, e.peer.size+1))
	for timeouts := 0; e.readErr == nil && !e.sawEOF && e.read < total; {
		e.mayDetach()
		if e.prepare(e.readDice, timeouts, e.handle.SetReadDeadline); timeouts == 0 {
			began = time.Now()
		}
		n, err := e.readOnce(buffer[:min(total-e.read, e.readDice.upTo(len(buffer)))])
		if timeouts++; n == 0 && errors.Is(err, os.ErrDeadlineExceeded) {
			continue
		}
		timeouts, e.longestPause = 0, max(e.longestPause, min(time.Since(began), e.peer.sinceOffer(e.read)))
		e.corrupt = e.corrupt || !bytes.HasPrefix(e.peer.text[e.read:], buffer[:n])
		e.read += n
		if e.sawEOF = errors.Is(err, io.EOF); !e.sawEOF {
			e.readErr = err
		}
	}
}

// mayDetach tries a few times. A connection that is detached only passes the socket's bytes on.
func (e *end) mayDetach() {
	if e.reads++; e.detachFrom == 0 || e.detached || e.refusals == 3 || e.reads < e.detachFrom+4*e.refusals {
		return
	}
	e.talk.w.step()
	err := e.conn.Detach()
	if e.detachErr = errors.Join(e.detachErr, err); err != nil {
		e.refusals++
		e.peerHadLeft = e.peerHadLeft || e.peer.left.Load()
	}
	e.detached = err == nil
}

func (e *end) readOnce(p []byte) (int, error) {
	if !e.loans || e.readDice.oneIn(2) {
		return e.handle.Read(p)
	}
	if e.readDice.oneIn(3) {
		return e.takeOnce(p)
	}
	b, err := e.handle.PeekAtLeast(e.readDice.upTo(min(len(p), 3000)))
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return 0, err
	} else if err != nil {
		return e.handle.Read(p) // the bytes before it come first
	}
	if e.naps {
		time.Sleep(e.readDice.wait(e.talk.w.tick())) // the path may end under the loan
	}
	n := copy(p, b.Bytes)
	return n, b.Release(n)
}

// takeOnce reads as WriteTo does.
func (e *end) takeOnce(p []byte) (int, error) {
	own := relay.BuffersOf(e.handle)
	own.AwaitBytes()
	taken := own.Take()
	if taken == nil {
		return e.handle.Read(p)
	}
	if e.naps {
		time.Sleep(e.readDice.wait(e.talk.w.tick()))
	}
	data := slices.Concat(taken.Slices()...)
	taken.Free()
	n := copy(p, data)
	if n < len(data) {
		own.Unread(data[n:])
	}
	return n, nil
}
