package work

import (
	"bytes"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/usage"
)

const (
	residentPerEnd stats.Unit = "rss-B/end"
	// dialers is how many connections are set up at once.
	dialers = 8
)

func (c *Client) idle(n int) (stats.Figures, error) { return c.idleCost(n, modeIdle) }

func (c *Client) idleReading(n int) (stats.Figures, error) { return c.idleCost(n, modeIdleReading) }

// idleCost measures what n connections cost while they do nothing.
func (c *Client) idleCost(n int, m mode) (stats.Figures, error) {
	before, err := c.held()
	if err != nil {
		return nil, err
	}
	start := now()
	if err := c.openIdle(n, m); err != nil {
		return nil, err
	}
	setUp := now() - start
	time.Sleep(c.Time) // spinning and trimming after the last message are not idleness
	cpu, err := c.idleCPU()
	if err != nil {
		return nil, err
	}
	after, err := c.held()
	if err != nil {
		return nil, err
	}
	perEnd := func(client, server int64) float64 { return float64(client+server) / float64(2*n) }
	var f stats.Figures
	f.Add(residentPerEnd, perEnd(after.client.Resident-before.client.Resident, after.server.Resident-before.server.Resident))
	f.Add("pinned-B/end", perEnd(after.client.Pinned-before.client.Pinned, after.server.Pinned-before.server.Pinned))
	f.Add("threads", float64(max(after.client.Threads, after.server.Threads)))
	f.Add("fds/end", perEnd(after.client.Descriptors-before.client.Descriptors, after.server.Descriptors-before.server.Descriptors))
	f.Add("idle-cpu-ns/s", cpu)
	f.Add("setup-ns/conn", float64(setUp)/float64(n))
	return f, nil
}

// openIdle opens n connections, and has each carry one message each way.
func (c *Client) openIdle(n int, m mode) error {
	var started, opened atomic.Int64
	message := pattern(mediumMessage)
	err := inParallel(dialers, func(int) error {
		reply := make([]byte, len(message))
		for started.Add(1) <= int64(n) {
			conn, err := c.open(c.Peers[0], m, len(message))
			if err != nil {
				return err
			}
			clear(reply)
			if err := exchange(conn, message, reply); err != nil {
				return err
			}
			if !bytes.Equal(message, reply) {
				return errWrongEcho
			}
			if m == modeIdleReading {
				go func() { _, _ = conn.Read(make([]byte, 1)) }()
			}
			opened.Add(1)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("after %d connections: %w", opened.Load(), err)
	}
	return nil
}

// idleCPU has each end watch itself in turn, so that asking is not counted.
func (c *Client) idleCPU() (float64, error) {
	own := usage.IdleCPU(c.Time)
	answer, err := c.Peers[0].Ask(AskIdleCPU)
	return own + answer.IdleCPU, err
}
