package work

import (
	"errors"
	"os"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/stats"
)

// A Placement is the CPU that the client and its server have from their start.
type Placement int

// The placements.
const (
	Anywhere  Placement = iota
	OwnCores            // each is pinned to a core of its own
	OneCore             // both are pinned to the same core
	OwnQuotas           // each has a cgroup with a quota of one core
)

// movedRoundTrips puts both ends on one core once their connection is in use.
func (c *Client) movedRoundTrips() (stats.Figures, error) {
	core, err := confine.Cores(1)
	if err != nil {
		return nil, err
	}
	conn, err := c.open(c.Peers[0], modeEcho, smallMessage)
	if err != nil {
		return nil, err
	}
	message, reply := pattern(smallMessage), make([]byte, smallMessage)
	trips := &worker{op: func() error { return exchange(conn, message, reply) }}
	if err := trips.run(now() + c.Time/5); err != nil {
		return nil, err
	}
	if err := errors.Join(confine.Move(os.Getpid(), core), confine.Move(c.Peers[0].PID(), core)); err != nil {
		return nil, err
	}
	return c.measure(2*smallMessage, &worker{op: trips.op})
}
