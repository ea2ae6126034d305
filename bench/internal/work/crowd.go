package work

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

// joiningTrips is how many of its longest messages a member has echoed as it joins.
const joiningTrips = 4

var errHostFull = errors.New("under a tenth of this host's memory is left: try fewer clients")

// A crowd is the client processes of a Client's first peer.
type crowd struct {
	client *Client

	mu      sync.Mutex // while it gathers
	members []*child.Process
}

func (c *crowd) start() (*child.Process, error) {
	memory, err := readHostMemory()
	if err != nil {
		return nil, err
	}
	if memory.available < memory.total/10 {
		return nil, errHostFull
	}
	p, err := c.client.StartMember()
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = append(c.members, p)
	return p, nil
}

// join has a member dial, and move a few MiB each way.
func (c *crowd) join(p *child.Process) error {
	_, err := tell(p, order{Contender: c.client.Contender.Name, Address: c.client.Peers[0].Address(), Trips: joiningTrips, Size: maxMemberMessage})
	return err
}

// gather starts n members, and has each join.
func (c *crowd) gather(n int) error {
	var started, joined atomic.Int64
	err := inParallel(dialers, func(int) error {
		for started.Add(1) <= int64(n) {
			p, err := c.start()
			if err == nil {
				err = c.join(p)
			}
			if err != nil {
				started.Store(int64(n)) // stops the others
				return err
			}
			joined.Add(1)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("after %d clients: %w", joined.Load(), err)
	}
	return nil
}

// countShared gives members an order in turn, and counts those that are then on shm.
func (c *crowd) countShared(members []*child.Process, o order) (onSHM int, err error) {
	for _, p := range members {
		result, err := tell(p, o)
		if err != nil {
			return 0, err
		}
		if c.client.Contender.Negotiates {
			c.client.noteChoice(result.Transport)
		}
		if result.Transport == rnet.SHM.String() {
			onSHM++
		}
	}
	return onSHM, nil
}

// disperse waits for the members to exit. After a failure there is no need to:
// they end with this process.
func (c *crowd) disperse() (err error) {
	for _, p := range c.members {
		if exit := p.Close(); exit != nil {
			err = cmp.Or(err, fmt.Errorf("a client process: %w", exit))
		}
	}
	return err
}
