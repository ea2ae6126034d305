package work

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

const (
	clientsServed stats.Unit = "served"
	// leastUlimit lets a Go program start and listen.
	leastUlimit = 16
)

// underUlimit adds client processes one by one until the server takes no more.
func (c *Client) underUlimit(descriptors int) (stats.Figures, error) {
	clients := &crowd{client: c}
	served := 0
	for ; served < descriptors; served++ {
		joined, err := clients.tryOneMore()
		if err != nil {
			return nil, fmt.Errorf("after %d clients: %w", served, err)
		}
		if !joined {
			break
		}
	}
	// A server that made room by breaking earlier connections has not served them.
	onSHM, err := clients.countShared(clients.members[:served], order{Trips: 1, Size: smallMessage})
	if err != nil {
		return nil, err
	}
	var f stats.Figures
	f.Add(clientsServed, float64(served))
	f.Add(clientsOnSHM, float64(onSHM))
	return f, clients.disperse()
}

// tryOneMore starts a member, and reports whether the server had the descriptors for it.
func (c *crowd) tryOneMore() (joined bool, err error) {
	p, err := c.start()
	if err != nil {
		return false, err
	}
	result := make(chan error, 1)
	go func() { result <- c.join(p) }()
	for {
		var failure error
		select {
		case failure = <-result:
			if failure == nil {
				return true, nil
			}
		case <-time.After(100 * time.Millisecond):
		}
		server, err := c.client.Peers[0].Ask(AskFault)
		switch full := strings.Contains(server.Fault, syscall.EMFILE.Error()); {
		case err != nil:
			return false, err
		// Accept fails as soon as it has taken the last descriptor, for a member that is then served.
		case full && server.Accepted < int64(len(c.members)):
			return false, nil
		// On network shm the dial is refused instead.
		case failure != nil && !c.client.Contender.Negotiates && strings.Contains(failure.Error(), "ulimit -n"):
			return false, nil
		case failure != nil:
			return false, failure
		case server.Fault != "" && !full:
			return false, errors.New("the server failed")
		}
	}
}
