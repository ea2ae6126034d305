package work

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"unsafe"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

// The client is rank 0 of a ring, and its peers are the others. Each rank dials
// the next, but the client dials the last as well, so that it need not listen.

const (
	ranks     = 4
	floatSize = 4
)

// An order is one byte that goes round the ring, from the client to the client.
const (
	orderReduce = iota
	orderCheck
)

// An invitation opens each connection of the ring.
type invitation struct {
	Rank    int      // of the receiver; 0 on the connection that closes the ring
	Further []string // the addresses of the ranks after it
}

func invite(conn net.Conn, i invitation) error {
	text, err := json.Marshal(i)
	if err == nil {
		_, err = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(text))), text...))
	}
	return err
}

func readInvitation(conn net.Conn) (i invitation, err error) {
	var length uint16
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return i, err
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(conn, text); err != nil {
		return i, err
	}
	return i, json.Unmarshal(text, &i)
}

// A rank is one process's part in the sum.
type rank struct {
	index          int
	previous, next net.Conn
	input, sum     []float32
}

// term is a whole number, so that the order of the additions does not matter.
func term(rank, i int) float32 { return float32((i%patternPeriod + 1) * (rank + 1)) }

func newRank(index, size int, previous, next net.Conn) *rank {
	count := (size + floatSize - 1) / floatSize
	r := &rank{index, previous, next, make([]float32, count), make([]float32, count)}
	for i := range r.input {
		r.input[i] = term(index, i)
	}
	return r
}

// chunk returns the part of a vector that lies some places behind the rank's own.
func (r *rank) chunk(vector []float32, behind int) []float32 {
	i := (r.index + 2*ranks - behind) % ranks
	return vector[i*len(vector)/ranks : (i+1)*len(vector)/ranks]
}

func bytesOf(v []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(v))), len(v)*floatSize)
}

// allReduce is a reduce-scatter and then an all-gather. In both, each step passes
// on what the last one received.
func (r *rank) allReduce() error {
	out, written := r.chunk(r.input, 0), make(chan error, 1)
	for step := 1; step <= 2*(ranks-1); step++ {
		go func(out []byte) {
			_, err := r.next.Write(out)
			written <- err
		}(bytesOf(out))
		in := r.chunk(r.sum, step)
		if _, err := io.ReadFull(r.previous, bytesOf(in)); err != nil {
			return err
		}
		if step < ranks {
			for i, own := range r.chunk(r.input, step) {
				in[i] += own
			}
		}
		if err := <-written; err != nil {
			return err
		}
		out = in
	}
	return nil
}

func (r *rank) check() error {
	for i, got := range r.sum {
		var want float32
		for rank := range ranks {
			want += term(rank, i)
		}
		if got != want {
			return fmt.Errorf("rank %d has %v at index %d, want %v", r.index, got, i, want)
		}
	}
	return nil
}

func (r *rank) obey(order byte) error {
	if order == orderCheck {
		return r.check()
	}
	return r.allReduce()
}

// lead gives an order. A rank passes the next order on only when it has obeyed this one.
func (r *rank) lead(order byte) error {
	if _, err := r.next.Write([]byte{order}); err != nil {
		return err
	}
	if _, err := io.ReadFull(r.previous, make([]byte, 1)); err != nil {
		return err
	}
	return r.obey(order)
}

func (r *rank) follow() error {
	for order := make([]byte, 1); ; {
		if _, err := io.ReadFull(r.previous, order); err != nil {
			return err
		}
		if _, err := r.next.Write(order); err != nil {
			return err
		}
		if err := r.obey(order[0]); err != nil {
			return err
		}
	}
}

func (c *Client) allReduces(size int) (stats.Figures, error) {
	next, err := c.dial(c.Peers[0])
	if err != nil {
		return nil, err
	}
	previous, err := c.dial(c.Peers[len(c.Peers)-1])
	if err != nil {
		return nil, err
	}
	first := invitation{Rank: 1}
	for _, peer := range c.Peers[1:] {
		first.Further = append(first.Further, peer.Address())
	}
	if err := errors.Join(invite(next, first), invite(previous, invitation{})); err != nil {
		return nil, err
	}
	r := newRank(0, size, previous, next)
	f, err := c.measureAnswered(size, &worker{op: func() error { return r.lead(orderReduce) }})
	// The second check comes back only if every rank has passed the first.
	for i := 0; i < 2 && err == nil; i++ {
		err = r.lead(orderCheck)
	}
	return f, err
}

func serveRank(s *Server, ln net.Listener) error {
	closing := make(chan net.Conn, 1)
	return s.accept(ln, func(previous net.Conn) (err error) {
		i, err := readInvitation(previous)
		var next net.Conn
		switch {
		case err != nil:
			return err
		case i.Rank == 0:
			closing <- previous
			return nil
		case len(i.Further) == 0:
			next = <-closing
		default:
			if next, err = s.Dial(i.Further[0]); err != nil {
				return err
			}
			err = invite(next, invitation{i.Rank + 1, i.Further[1:]})
		}
		if err == nil {
			err = newRank(i.Rank, s.n, previous, next).follow()
		}
		s.fail(err) // before the client can notice
		_ = next.Close()
		return err
	})
}
