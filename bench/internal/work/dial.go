package work

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

// settleLimit bounds the wait for what is released in the background.
const settleLimit = 10 * time.Second

func (c *Client) dialRate() (stats.Figures, error) { return c.measure(0, &worker{op: c.cycle()}) }

// dialCycles runs n cycles, and reports what they leave behind.
func (c *Client) dialCycles(n int) (stats.Figures, error) {
	before, err := c.held()
	if err != nil {
		return nil, err
	}
	cycle, start := c.cycle(), now()
	for i := range n {
		if err := cycle(); err != nil {
			return nil, fmt.Errorf("after %d cycles: %w", i, err)
		}
	}
	var f stats.Figures
	f.Add(stats.Rate, float64(n)/(now()-start).Seconds())
	for deadline := now() + settleLimit; ; time.Sleep(100 * time.Millisecond) {
		after, err := c.held()
		left := leftOver(before, after)
		if err != nil || now() > deadline || !slices.ContainsFunc(left, func(l stats.Figure) bool { return l.Value > 0 }) {
			return append(f, left...), err
		}
	}
}

func serveDials(s *Server, ln net.Listener) error {
	return s.accept(ln, func(conn net.Conn) error { return echo(conn, make([]byte, smallMessage)) })
}

// cycle returns an operation that dials, makes one round trip and closes.
func (c *Client) cycle() func() error {
	message, reply := pattern(smallMessage), make([]byte, smallMessage)
	return func() error {
		conn, err := c.dial(c.Peers[0])
		if err != nil {
			return err
		}
		return errors.Join(exchange(conn, message, reply), conn.Close())
	}
}

func leftOver(before, after ends) (f stats.Figures) {
	add := func(unit stats.Unit, count func(Held) int64) {
		f.Add(unit, float64(max(count(after.client)-count(before.client), 0)+max(count(after.server)-count(before.server), 0)))
	}
	add("left-goroutines", func(h Held) int64 { return h.Goroutines })
	add("left-fds", func(h Held) int64 { return h.Descriptors })
	add("left-maps", func(h Held) int64 { return h.SharedMappings })
	add("left-verbs", func(h Held) int64 { return h.VerbsObjects })
	add("left-pinned-B", func(h Held) int64 { return h.Pinned })
	return f
}
