package work

import (
	"errors"
	"maps"
	"net"
	"sync"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/program"
	"github.com/rsock-go/rnet/internal/leaf/census"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/leaf/usage"
)

// A Peer is a server process, as the client sees it.
type Peer interface {
	// Address is where it listens through the contender.
	Address() string
	// PID is its process, if that is on this host.
	PID() int
	// Ask goes over the control channel, never through the contender.
	Ask(Question) (Answer, error)
}

// A Client is the measuring end of one round. Connections are left to the end
// of the process unless closing is part of the workload.
type Client struct {
	Contender contender.Contender
	Peers     []Peer
	Remote    bool          // the peers are on another host
	Time      time.Duration // how long each measurement lasts
	Command   string        // the path of the rnet command
	// StartMember starts a process that calls [PlayMember].
	StartMember func() (*child.Process, error)

	programs []*program.Program

	mu     sync.Mutex
	chosen map[string]int
}

// Chosen counts the connections by transport, for a contender that chooses.
func (c *Client) Chosen() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.chosen)
}

func (c *Client) dial(peer Peer) (net.Conn, error) {
	conn, err := c.Contender.Dial(peer.Address())
	if err == nil && c.Contender.Negotiates {
		c.noteChoice(rnet.TransportOf(conn).String())
	}
	return conn, err
}

func (c *Client) noteChoice(transport string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.chosen == nil {
		c.chosen = map[string]int{}
	}
	c.chosen[transport]++
}

// spent sums over the client, its peers and its programs.
func (c *Client) spent() (total usage.Spent, err error) {
	total = usage.ReadSpent()
	if c.Contender.Reach == contender.Simulated {
		return total, nil // the peers are in this process
	}
	cpu, err := c.programsCPU()
	total.CPU += cpu
	for _, peer := range c.Peers {
		answer, failure := peer.Ask(AskSpent)
		err = errors.Join(err, failure)
		total.CPU += answer.Spent.CPU
		total.Allocations += answer.Spent.Allocations
	}
	return total, err
}

// Held is what one end holds.
type Held struct {
	usage.Held
	VerbsObjects int64
}

func readHeld() (held Held, err error) {
	held.Held, err = usage.ReadHeld()
	for _, n := range census.Open() {
		held.VerbsObjects += n
	}
	return held, err
}

// ends is what the client and its first peer hold.
type ends struct{ client, server Held }

func (c *Client) held() (ends, error) {
	answer, remote := c.Peers[0].Ask(AskHeld)
	own, local := readHeld()
	return ends{own, answer.Held}, errors.Join(remote, local)
}

// inParallel returns as soon as one call fails, since the rest may then block
// for ever.
func inParallel(n int, do func(i int) error) error {
	results := make(chan error, n)
	for i := range n {
		go func() { results <- do(i) }()
	}
	for range n {
		if err := <-results; err != nil {
			return err
		}
	}
	return nil
}
