package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestRaftSurvivesItsLeader(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		nodes := startCluster(t, n, 3)
		var entries []string
		commit := func(count int) (leader *raftNode) {
			for range count {
				entries = append(entries, fmt.Sprintf("entry %d", len(entries)))
				leader = applyOnLeader(t, nodes, entries[len(entries)-1])
			}
			for _, node := range nodes {
				require.Eventually(t, func() bool { return slices.Equal(entries, node.log.entries()) },
					testbed.Patience, 5*time.Millisecond, "a node lacks entries")
			}
			return leader
		}

		leader := commit(10)
		require.NoError(t, leader.stop())
		nodes = slices.DeleteFunc(nodes, func(node *raftNode) bool { return node == leader })
		commit(10)
	})
}

// applyOnLeader offers an entry to each node until one commits it. Leadership
// may move at any moment on a busy machine.
func applyOnLeader(t *testing.T, nodes []*raftNode, entry string) *raftNode {
	for deadline := time.Now().Add(testbed.Patience); ; time.Sleep(5 * time.Millisecond) {
		var err error
		for _, node := range nodes {
			if err = node.Apply([]byte(entry), 0).Error(); err == nil {
				return node
			}
		}
		require.True(t, time.Now().Before(deadline), "no leader: %v", err)
	}
}

type raftNode struct {
	*raft.Raft
	log  *entryLog
	stop func() error
}

func startCluster(t *testing.T, n *testbed.Network, size int) []*raftNode {
	var members raft.Configuration
	var layers []*streamLayer
	for i := range size {
		layer := &streamLayer{Listener: n.Listener(t), network: n}
		layer.closed, layer.markClosed = context.WithCancel(context.Background())
		layers = append(layers, layer)
		members.Servers = append(members.Servers,
			raft.Server{ID: raft.ServerID(strconv.Itoa(i)), Address: raft.ServerAddress(layer.Addr().String())})
	}
	timeout := 200 * time.Millisecond
	if n.Is(testbed.Adapter) {
		timeout = time.Second
	}
	var nodes []*raftNode
	for i, layer := range layers {
		layer.cluster = layers
		config := raft.DefaultConfig()
		config.LocalID, config.LogOutput = members.Servers[i].ID, io.Discard
		config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = timeout, timeout, timeout
		store, snapshots := raft.NewInmemStore(), raft.NewDiscardSnapshotStore()
		transport := raft.NewNetworkTransport(layer, 2, 10*time.Second, io.Discard)
		require.NoError(t, raft.BootstrapCluster(config, store, store, snapshots, transport, members))
		node := &raftNode{log: &entryLog{}}
		var err error
		node.Raft, err = raft.NewRaft(config, node.log, store, store, snapshots, transport)
		require.NoError(t, err)
		node.stop = sync.OnceValue(func() error { return errors.Join(transport.Close(), node.Shutdown().Error()) })
		t.Cleanup(func() { assert.NoError(t, node.stop()) })
		nodes = append(nodes, node)
	}
	return nodes
}

// streamLayer is a node's listener and dialer. Closing it ends the node's
// connections too, as the death of its process would.
type streamLayer struct {
	net.Listener
	network    *testbed.Network
	cluster    []*streamLayer
	closed     context.Context
	markClosed context.CancelFunc
}

func (s *streamLayer) Accept() (net.Conn, error) { return s.own(s.Listener.Accept()) }

func (s *streamLayer) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	for _, peer := range s.cluster {
		// A dead node's port may be another process's by now.
		if peer.Addr().String() == string(address) && peer.closed.Err() != nil {
			return nil, syscall.ECONNREFUSED
		}
	}
	ctx, cancel := context.WithTimeout(s.closed, timeout)
	defer cancel()
	return s.own(s.network.Dial(ctx, string(address)))
}

func (s *streamLayer) own(conn net.Conn, err error) (net.Conn, error) {
	if err == nil {
		context.AfterFunc(s.closed, func() { _ = conn.Close() })
	}
	return conn, err
}

func (s *streamLayer) Close() error {
	s.markClosed()
	return s.Listener.Close()
}

// entryLog is the replicated state: the entries in order.
type entryLog struct {
	mu      sync.Mutex
	applied []string
}

func (l *entryLog) Apply(entry *raft.Log) any {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.applied = append(l.applied, string(entry.Data))
	return nil
}

// entries leaves out repeats: an entry whose leader was deposed is offered
// again, though it may have been committed.
func (l *entryLog) entries() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Compact(slices.Clone(l.applied))
}

func (*entryLog) Snapshot() (raft.FSMSnapshot, error) { return nil, errors.ErrUnsupported }

func (*entryLog) Restore(io.ReadCloser) error { return errors.ErrUnsupported }
