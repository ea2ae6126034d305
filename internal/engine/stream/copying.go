package stream

import (
	"net"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

// maxTakenBytes bounds what one write of a copy is given.
const maxTakenBytes = 256 << 10

// WriteError names the failure of a copy's write, as that of a Write is named.
func (n *Names) WriteError(err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: "write", Net: n.Network, Source: n.Local, Addr: n.Remote, Err: err}
}

// copyBuffers are a bare stream's [relay.Buffers].
type copyBuffers struct{ *Stream }

func (c copyBuffers) Reserve(wait bool) relay.Room {
	if wait {
		c.writers.Lock()
	} else if !c.writers.TryLock() {
		return nil
	}
	defer c.writers.Unlock()
	if room := c.ReserveTied(wait); room != nil {
		return room
	}
	return nil
}

func (c copyBuffers) AwaitBytes() int {
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.awaitBytes() != nil {
		return 0
	}
	return c.in.unread()
}

func (c copyBuffers) Take() relay.Taken {
	if !c.readers.TryLock() {
		return nil
	}
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.readError() != nil {
		return nil
	}
	taken, _ := c.takePieces(maxTakenBytes)
	return taken
}

// A Room is a copy's loan of memory to send from.
type Room struct {
	stream *Stream
	piece  piece
}

// ReserveTied is [relay.Buffers.Reserve]. It must not overlap WriteTied.
func (s *Stream) ReserveTied(wait bool) *Room {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	for s.writeError() == nil {
		// Without the wait, a buffer that the pool offers later goes back to it.
		if p, ok := s.out.lend(loan.AtLeast(1)); ok {
			return &Room{s, p}
		} else if !wait {
			break
		}
		s.waitToSend()
	}
	return nil
}

func (r *Room) Bytes() []byte { return r.piece.data }

// Cancel ends the loan, and sends nothing.
func (r *Room) Cancel() {
	r.stream.mu.Lock()
	defer r.stream.mu.Unlock()
	r.stream.out.freeLent(r.piece)
}

// Send is for a bare stream.
func (r *Room) Send(n int) (int, error) {
	s := r.stream
	s.beginWrite()
	defer s.endWrite()
	n, err := s.commit(r.piece, n)
	return n, s.Names().WriteError(err)
}

// SendTied is as CommitTied.
func (r *Room) SendTied(n int, write func([]byte) (int, error)) (int, error) {
	r.stream.mu.Lock()
	return r.stream.commitTied(r.piece, n, write)
}

// AwaitTied is [relay.Buffers.AwaitBytes], with the error of ReadTied.
func (s *Stream) AwaitTied() (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.awaitTiedBytes(); err != nil {
		return 0, err
	}
	return s.beforeSeek(s.in.unread()), nil
}

// TakeTied is [relay.Buffers.Take] up to the next seek. It also counts the bytes.
func (s *Stream) TakeTied() (relay.Taken, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tie.shut || s.readDeadline.expired {
		return nil, 0
	}
	return s.takePieces(s.beforeSeek(maxTakenBytes))
}

// takenPieces have left the inbox, and count as read.
type takenPieces struct {
	stream *Stream
	n      int
	pieces [relay.MaxTaken]piece
	slices [relay.MaxTaken][]byte
}

// takePieces takes whole pieces, of at most limit bytes in all.
func (s *Stream) takePieces(limit int) (_ relay.Taken, size int) {
	t := &takenPieces{stream: s}
	for in := &s.in; t.n < relay.MaxTaken && !in.inbox.empty(); t.n++ {
		if len(in.inbox.first().data) > min(limit-size, buffers.MaxBlock) || !in.lendFirst() {
			break
		}
		p := in.inbox.pop()
		t.pieces[t.n], t.slices[t.n], size = p, p.data, size+len(p.data)
	}
	if size == 0 {
		return nil, 0
	}
	s.in.consumed(size)
	s.reopenWindow()
	return t, size
}

func (t *takenPieces) Slices() [][]byte { return t.slices[:t.n] }

func (t *takenPieces) Free() {
	t.stream.mu.Lock()
	defer t.stream.mu.Unlock()
	for _, p := range t.pieces[:t.n] {
		t.stream.in.putBack(p, len(p.data))
	}
}
