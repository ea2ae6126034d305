package work

import (
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

const stalledMessage = 16 << 10

func (c *Client) busyAmong(n int) (stats.Figures, error) {
	return c.amongNeighbours(func(*stats.Figures) error { return c.openIdle(n, modeIdleReading) })
}

func (c *Client) stalled(n int) (stats.Figures, error) {
	return c.amongNeighbours(func(f *stats.Figures) error {
		accepted, err := c.stall(n)
		f.Add("stalled-B/conn", float64(accepted)/float64(n))
		return err
	})
}

// amongNeighbours measures a new connection before and after others are added,
// and reports the fraction of its speed that it keeps.
func (c *Client) amongNeighbours(add func(*stats.Figures) error) (stats.Figures, error) {
	tripAlone, rateAlone, err := c.speed()
	if err != nil {
		return nil, err
	}
	var extra stats.Figures
	if err := add(&extra); err != nil {
		return nil, err
	}
	// Collect the garbage of the set-up now, and not during the measurement.
	if _, err := c.held(); err != nil {
		return nil, err
	}
	trip, rate, err := c.speed()
	if err != nil {
		return nil, err
	}
	var f stats.Figures
	f.Add(stats.Rate, rate)
	f.Add("rate-kept", rate/rateAlone)
	f.Add("rtt-ns", trip)
	f.Add("rtt-kept", tripAlone/trip)
	return append(f, extra...), nil
}

// speed measures a 64 B round trip and the rate of 2 KiB writes.
func (c *Client) speed() (tripNs, rate float64, err error) {
	trips, err := c.roundTrips(smallMessage)
	if err != nil {
		return 0, 0, err
	}
	written, err := c.measureWrites(mediumMessage)
	tripNs, _ = trips.Get(stats.TimePerOp)
	rate, _ = written.Get(stats.Rate)
	return tripNs, rate, err
}

// stall leaves n writers blocked on readers that never read, and returns how
// many bytes they got rid of.
func (c *Client) stall(n int) (int64, error) {
	var accepted atomic.Int64
	failures := make(chan error, n)
	message := pattern(stalledMessage)
	for range n {
		conn, err := c.open(c.Peers[0], modeStalled, len(message))
		if err != nil {
			return 0, err
		}
		go func() {
			for {
				if _, err := conn.Write(message); err != nil {
					failures <- err
					return
				}
				accepted.Add(int64(len(message)))
			}
		}()
	}
	// The windows are full once a whole interval passes without progress.
	for last := int64(-1); last != accepted.Load(); {
		last = accepted.Load()
		select {
		case err := <-failures:
			return 0, err
		case <-time.After(min(c.Time, time.Second)):
		}
	}
	return accepted.Load(), nil
}
