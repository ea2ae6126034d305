package negotiate

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// The clock in these tests is the bubble's.

// deadEnd runs body with a route from two rails to a host that drops everything.
func deadEnd(t *testing.T, body func(*testing.T, node, *route)) {
	netns := processNamespace()
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, ibvtest.Config{})
		client, server := c.node(2), c.node(1)
		server.adapter.Silence(server.addrs[0], true)
		body(t, client, &route{
			host: client.Host, transport: RDMA, timeout: defaultNegotiationTimeout, netns: netns,
			first: pair{client.addrs[0], server.addrs[0]}, door: 1, remotes: []netip.Addr{server.addrs[0]},
		})
	})
}

// nextAttempt waits as a keeper does, and returns when its next attempt began.
func nextAttempt(t *testing.T, r *route) time.Time {
	for {
		began := time.Now()
		_, wait, err := r.tryPair(t.Context(), nil, pair{}, false)
		if wait == 0 {
			require.Error(t, err)
			return began
		}
		time.Sleep(wait)
	}
}

func TestTimeoutsDoNotAddToTheTimeBetweenAttempts(t *testing.T) {
	deadEnd(t, func(t *testing.T, _ node, r *route) {
		r.pinned = true
		var gap time.Duration
		for last, i := nextAttempt(t, r), 0; i < 8; i++ {
			next := nextAttempt(t, r)
			gap, last = next.Sub(last), next
		}
		assert.Equal(t, 4*time.Second, gap)
	})
}

func TestPortThatComesUpIsTriedWithinASecond(t *testing.T) {
	deadEnd(t, func(t *testing.T, client node, r *route) {
		for _, addr := range client.addrs {
			client.adapter.Inject(addr, ibv.EventPortDown)
		}
		for range 6 { // until the first pair is shunned for longest
			nextAttempt(t, r)
		}
		up := time.Now().Add(time.Millisecond)
		time.AfterFunc(time.Until(up), func() { client.adapter.Inject(client.addrs[1], ibv.EventPortUp) })
		assert.LessOrEqual(t, nextAttempt(t, r).Sub(up), time.Second)
		assert.NotZero(t, client.pairs.state(pair{client.addrs[1], r.first.remote}).failedAt)
	})
}
