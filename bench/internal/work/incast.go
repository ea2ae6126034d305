package work

import (
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

const incastMessage = 16 << 10

// incast has n connections write into one process, which checks every byte.
func (c *Client) incast(n int) (stats.Figures, error) {
	senders := make([]sender, n)
	for i := range senders {
		conn, err := c.open(c.Peers[0], modeCheckedSink, incastMessage)
		if err != nil {
			return nil, err
		}
		senders[i].conn = conn
		if err := senders[i].confirm(); err != nil {
			return nil, err
		}
	}
	rnrBefore, err := c.rnr()
	if err != nil {
		return nil, err
	}
	var stop atomic.Bool
	source := pattern(incastMessage + patternPeriod)
	sent := make(chan error, 1)
	go func() { sent <- inParallel(n, func(i int) error { return senders[i].flood(source, &stop) }) }()
	f, err := c.watchReceiver(n)
	stop.Store(true)
	if err := errors.Join(err, <-sent); err != nil {
		return nil, err
	}
	rnr, err := c.rnr()
	for _, name := range slices.Sorted(maps.Keys(rnr)) {
		f.Add(stats.Unit(name), float64(rnr[name]-rnrBefore[name]))
	}
	return f, err
}

// flood writes the unbroken pattern until told to stop.
func (s *sender) flood(source []byte, stop *atomic.Bool) error {
	for !stop.Load() {
		s.message = source[s.sent%patternPeriod:][:incastMessage]
		if err := s.write(); err != nil {
			return err
		}
	}
	return s.confirm()
}

// watchReceiver takes the rates from two of the receiver's counts in mid-flow.
// The senders' own counts would credit a starved one with its full buffers.
func (c *Client) watchReceiver(n int) (stats.Figures, error) {
	time.Sleep(c.Time / 2)
	first, err := c.Peers[0].Ask(AskProgress)
	if err != nil {
		return nil, err
	}
	time.Sleep(c.Time)
	last, err := c.Peers[0].Ask(AskProgress)
	if err != nil {
		return nil, err
	}
	if len(first.Received) != n || len(last.Received) != n || last.At <= first.At {
		return nil, errors.New("the receiver's counts do not match the senders")
	}
	var total int64
	for i := range last.Received {
		last.Received[i] -= first.Received[i]
		total += last.Received[i]
	}
	var f stats.Figures
	f.Add(stats.Throughput, float64(total)/(last.At-first.At).Seconds())
	if total > 0 {
		f.Add("slowest/mean", float64(slices.Min(last.Received))*float64(n)/float64(total))
	}
	f.Add("checked-B", float64(total))
	return f, nil
}
