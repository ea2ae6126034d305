package work

import (
	"bytes"
	"errors"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/stats"
)

var errWrongEcho = errors.New("the echo differs from what was sent")

func (c *Client) roundTrips(size int) (stats.Figures, error) {
	conn, err := c.open(c.Peers[0], modeEcho, size)
	if err != nil {
		return nil, err
	}
	message, reply := pattern(size), bytes.Repeat([]byte{confirmRequest}, size)
	f, err := c.measure(2*size, &worker{op: func() error { return exchange(conn, message, reply) }})
	if err == nil && c.Contender.Reach != contender.Simulated && !bytes.Equal(message, reply) {
		return nil, errWrongEcho
	}
	return f, err
}

func (c *Client) measureWrites(size int) (stats.Figures, error) {
	conn, err := c.open(c.Peers[0], modeSink, size)
	if err != nil {
		return nil, err
	}
	return c.measure(size, (&sender{conn: conn, message: pattern(size)}).worker())
}

// fanout has one goroutine write to each peer in turn.
func (c *Client) fanout(peers int) (stats.Figures, error) {
	message := pattern(mediumMessage)
	senders := make([]sender, peers)
	for i, peer := range c.Peers {
		conn, err := c.open(peer, modeSink, len(message))
		if err != nil {
			return nil, err
		}
		senders[i] = sender{conn: conn, message: message}
	}
	turn := 0
	return c.measure(len(message), &worker{
		op: func() error {
			turn = (turn + 1) % peers
			return senders[turn].write()
		},
		confirm: func() error { return inParallel(peers, func(i int) error { return senders[i].confirm() }) },
	})
}
