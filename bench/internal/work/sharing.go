package work

import (
	"bytes"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/histogram"
)

// These workloads have busy connections share one pair of processes.

const (
	parallelMessage = 256 << 10
	floodMessage    = 1 << 20
	quietInterval   = time.Millisecond
)

func (c *Client) parallelWrites(connections int) (stats.Figures, error) {
	message := pattern(parallelMessage)
	workers := make([]*worker, connections)
	for i := range workers {
		conn, err := c.open(c.Peers[0], modeSink, len(message))
		if err != nil {
			return nil, err
		}
		workers[i] = (&sender{conn: conn, message: message}).worker()
	}
	return c.measure(len(message), workers...)
}

// quietNeighbour times occasional round trips beside a bulk transfer.
func (c *Client) quietNeighbour() (stats.Figures, error) {
	quiet, err := c.open(c.Peers[0], modeEcho, smallMessage)
	if err != nil {
		return nil, err
	}
	loud, err := c.open(c.Peers[0], modeSink, floodMessage)
	if err != nil {
		return nil, err
	}
	var stop atomic.Bool
	var sent atomic.Int64
	flooded := make(chan error, 1)
	go func() {
		s := sender{conn: loud, message: pattern(floodMessage)}
		for !stop.Load() {
			if err := s.write(); err != nil {
				flooded <- err
				return
			}
			sent.Store(s.sent)
		}
		flooded <- s.confirm()
	}()
	f, err := c.watchNeighbours(quiet, &sent)
	stop.Store(true)
	return f, errors.Join(err, <-flooded)
}

func (c *Client) watchNeighbours(quiet net.Conn, sent *atomic.Int64) (f stats.Figures, err error) {
	if _, err := pacedRoundTrips(quiet, c.Time/5); err != nil {
		return nil, err
	}
	before, err := c.spent()
	if err != nil {
		return nil, err
	}
	start, sentBefore := now(), sent.Load()
	latency, err := pacedRoundTrips(quiet, c.Time)
	if err != nil {
		return nil, err
	}
	elapsed, moved := now()-start, float64(sent.Load()-sentBefore)
	after, err := c.spent()
	addPercentiles(&f, latency)
	f.Add(stats.Throughput, moved/elapsed.Seconds())
	if moved > 0 {
		f.Add("cpu-ns/B", float64(after.CPU-before.CPU)/moved)
	}
	return f, err
}

// pacedRoundTrips goes on for d, and until it has a median.
func pacedRoundTrips(conn net.Conn, d time.Duration) (*histogram.Of[uint32], error) {
	latency := new(histogram.Of[uint32])
	message, reply := pattern(smallMessage), make([]byte, smallMessage)
	ticker := time.NewTicker(quietInterval)
	defer ticker.Stop()
	for until := now() + d; now() < until || !latency.Resolves(0.5); {
		<-ticker.C
		clear(reply)
		start := now()
		if err := exchange(conn, message, reply); err != nil {
			return nil, err
		}
		latency.Add(now() - start)
		if !bytes.Equal(message, reply) {
			return nil, errWrongEcho
		}
	}
	return latency, nil
}
