package work

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/bench/internal/stats"
)

// The two styles of bulk transfer differ only in the library's calls. Neither
// end touches the payload, so the count is confirmed over the control channel.

// progressPoll is the pause between two questions while the stream drains.
const progressPoll = 200 * time.Microsecond

func (c *Client) writes(size int) (stats.Figures, error) {
	return c.bulk(size, modeReadingSink, func(conn net.Conn) func() (int, error) {
		message := pattern(size)
		return func() (int, error) { return conn.Write(message) }
	})
}

func (c *Client) loans(size int) (stats.Figures, error) {
	return c.bulk(size, modePeekingSink, func(conn net.Conn) func() (int, error) {
		lending := rnet.Lending(conn)
		return func() (int, error) { return commit(lending, size) }
	})
}

func (c *Client) bulk(size int, m mode, sendOn func(net.Conn) func() (int, error)) (stats.Figures, error) {
	conn, err := c.open(c.Peers[0], m, size)
	if err != nil {
		return nil, err
	}
	send, sent := sendOn(conn), int64(0)
	return c.measure(size, &worker{
		op: func() error {
			n, err := send()
			sent += int64(n)
			return err
		},
		confirm: func() error { return awaitReceived(c.Peers[0], sent) },
	})
}

// commit sends size bytes, in as many loans as that takes.
func commit(conn *rnet.LendingConn, size int) (sent int, err error) {
	for sent < size {
		loan, err := conn.BorrowAtLeast(1)
		if err != nil {
			return sent, err
		}
		n, err := loan.Commit(min(len(loan.Bytes), size-sent))
		if sent += n; err != nil {
			return sent, err
		}
	}
	return sent, nil
}

// awaitReceived leaves bytes that never arrive to the round's timeout.
func awaitReceived(peer Peer, sent int64) error {
	for ; ; time.Sleep(progressPoll) {
		answer, err := peer.Ask(AskProgress)
		switch {
		case err != nil:
			return err
		case answer.Fault != "":
			return errors.New("the receiver failed")
		case len(answer.Received) == 0 || answer.Received[0] < sent:
		case answer.Received[0] > sent:
			return fmt.Errorf("sent %d bytes, but the receiver counted %d", sent, answer.Received[0])
		default:
			return nil
		}
	}
}

func readAndCount(conn net.Conn, buf []byte, received *atomic.Int64) error {
	for {
		n, err := conn.Read(buf)
		if err != nil {
			return err
		}
		received.Add(int64(n))
	}
}

func peekAndCount(conn *rnet.LendingConn, received *atomic.Int64) error {
	for {
		loan, err := conn.Peek()
		if err != nil {
			return err
		}
		n := len(loan.Bytes)
		if err := loan.Release(n); err != nil {
			return err
		}
		received.Add(int64(n))
	}
}
