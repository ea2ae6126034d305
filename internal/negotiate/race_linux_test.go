package negotiate

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A track is a route to a door that passes each ticket once. Its clock is a bubble's.
type track struct {
	route
	t              *testing.T
	client, server node
	// passed counts the streams that the door has let in.
	passed atomic.Int32
	// answer, if set, decides on a request that has spent its ticket.
	answer func(pair) error
}

// slowToResolve is an adapter whose dials take delay to start.
type slowToResolve struct {
	*ibvtest.Host
	delay time.Duration
}

func (s slowToResolve) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	time.Sleep(s.delay)
	return s.Host.Resolve(ctx, dst, opts)
}

func onTrack(t *testing.T, rails int, body func(*testing.T, *track)) {
	netns := processNamespace()
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, ibvtest.Config{})
		k := &track{t: t, client: c.node(rails), server: c.node(rails)}
		var seen sync.Map
		door, err := k.server.stack(RDMA).Listen(netip.AddrPortFrom(netip.IPv4Unspecified(), 0), stack.ListenConfig{
			Screen: func(req stack.Request) (func(), error) {
				if _, again := seen.LoadOrStore(string(req.Tag), nil); again {
					return nil, wire.RefusedJoin
				}
				if k.passed.Add(1); k.answer != nil {
					return nil, k.answer(pair{req.Remote.Addr(), req.Local.Addr()})
				}
				return nil, nil
			},
		})
		closing(t, door, err)
		k.route = route{
			host: k.client.Host, transport: RDMA, timeout: defaultNegotiationTimeout, netns: netns,
			first: pair{k.client.addrs[0], k.server.addrs[0]}, door: addrPortOf(door.Addr()).Port(), remotes: k.server.addrs,
		}
		body(t, k)
		assert.Empty(t, k.client.pairs.load)
	})
}

func (n node) silence(silent bool, addrs ...netip.Addr) {
	for _, addr := range addrs {
		n.adapter.Silence(addr, silent)
	}
}

// run waits as a keeper does, and then makes one attempt. The winner is zero if it fails.
func (k *track) run() (began time.Time, won pair) {
	for {
		k.serial++
		began = time.Now()
		winner, wait, err := k.race(k.t.Context(), pair{}, false, func() bool { return true })
		if winner.stream != nil {
			winner.stream.Reset()
			k.host.pairs.release(winner.choice)
		}
		if wait == 0 {
			require.Equal(k.t, winner.stream == nil, err != nil, err)
			return began, winner.pair
		}
		time.Sleep(wait)
	}
}

func TestOnePairAmongManyIsFoundWithin10sOfItsReturn(t *testing.T) {
	for _, rails := range []int{1, 2, 4, maxAddrs} {
		for _, after := range []time.Duration{0, 30 * time.Second, 31300 * time.Millisecond, 33 * time.Second, 37 * time.Second} {
			t.Run(fmt.Sprint(rails, " rails after ", after), func(t *testing.T) {
				onTrack(t, rails, func(t *testing.T, k *track) {
					k.client.silence(true, k.client.addrs...)
					k.server.silence(true, k.server.addrs...)
					good, back := pair{k.client.addrs[rails-1], k.server.addrs[rails/2]}, time.Now().Add(after)
					time.AfterFunc(after, func() {
						k.client.silence(false, good.local)
						k.server.silence(false, good.remote)
					})
					for won := (pair{}); won != good; {
						_, won = k.run()
						require.Less(t, time.Since(back), 8*time.Second)
					}
				})
			})
		}
	}
}

func TestPairThatLosesItsAnswersDoesNotSpendEveryTicket(t *testing.T) {
	onTrack(t, 2, func(t *testing.T, k *track) {
		k.answer = func(over pair) error {
			if over != k.first {
				return nil
			}
			<-t.Context().Done()
			return wire.RefusedJoin
		}
		k.host.pairs.noteCheck(k.first, nil, time.Now())
		for _, key := range k.candidates() { // only the first has ever worked
			k.host.pairs.noteFailure(key, time.Now())
		}
		time.Sleep(time.Second)
		_, won := k.run()
		require.Zero(t, won)
		_, won = k.run()
		assert.NotZero(t, won)
	})
}

func TestSpentTicketDoesNotHideWhyARaceFailed(t *testing.T) {
	onTrack(t, 2, func(t *testing.T, k *track) {
		k.answer = func(pair) error {
			time.Sleep(2 * headStart)
			return wire.RefusedResources
		}
		_, _, err := k.race(t.Context(), pair{}, true, func() bool { return true })
		assert.ErrorIs(t, err, wire.RefusedResources)
	})
}

func TestPathThatIsNoLongerWantedDoesNotWin(t *testing.T) {
	onTrack(t, 1, func(t *testing.T, k *track) {
		winner, wait, err := k.race(t.Context(), pair{}, false, func() bool { return k.passed.Load() == 0 })
		require.NoError(t, err)
		assert.Zero(t, wait)
		assert.Zero(t, winner.pair)
		assert.Zero(t, k.host.pairs.state(k.first).failedAt)
	})
}

func TestDeadPairCostsAHeadStartAndThenComesLast(t *testing.T) {
	onTrack(t, 2, func(t *testing.T, k *track) {
		k.server.silence(true, k.first.remote)
		began, won := k.run()
		assert.Equal(t, pair{k.client.addrs[1], k.server.addrs[1]}, won)
		assert.Equal(t, headStart, time.Since(began))
		time.Sleep(time.Second)
		began, _ = k.run()
		assert.Zero(t, time.Since(began))
	})
}

func TestPairsThatAreAllSlowGiveOnePathAndNoBlame(t *testing.T) {
	onTrack(t, 2, func(t *testing.T, k *track) {
		k.client.process = newProcess(t, HostConfig{RDMA: slowToResolve{k.client.adapter, 5 * headStart}})
		k.host = k.client.Host
		_, won := k.run()
		assert.Equal(t, k.first, won)
		assert.EqualValues(t, 1, k.passed.Load())
		for _, key := range k.candidates() {
			assert.Zero(t, k.host.pairs.state(key).failedAt, key)
		}
	})
}

func TestTimeoutsDoNotAddToTheTimeBetweenAttempts(t *testing.T) {
	onTrack(t, 1, func(t *testing.T, k *track) {
		k.server.silence(true, k.server.addrs...)
		var before, last time.Time
		for range 8 {
			before = last
			last, _ = k.run()
		}
		assert.Equal(t, 4*time.Second, last.Sub(before))
	})
}

func TestPortThatComesUpIsTriedWithinASecond(t *testing.T) {
	onTrack(t, 2, func(t *testing.T, k *track) {
		for _, addr := range k.client.addrs {
			k.client.adapter.Inject(addr, ibv.EventPortDown)
		}
		for range 6 { // until the first port's pairs are shunned for longest
			k.run()
		}
		up := time.Now().Add(time.Millisecond)
		time.AfterFunc(time.Until(up), func() { k.client.adapter.Inject(k.client.addrs[1], ibv.EventPortUp) })
		_, won := k.run()
		assert.Equal(t, k.client.addrs[1], won.local)
		assert.LessOrEqual(t, time.Since(up), time.Second)
	})
}

func TestConnectionWithoutAnAnchorIsNotSpread(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	l := newLink(c.node(2), c.node(2))
	var socket syscall.RawConn
	l.cfg.Net.Control = func(_, _ string, raw syscall.RawConn) error { socket = raw; return nil }
	joins, first := l.client.pairs.joinsTo(l.server.addrs[0]), pair{l.client.addrs[0], l.server.addrs[0]}
	for range maxJoins { // so that spreading waits
		joins <- struct{}{}
	}
	l.client.pairs.count(first, 1) // so that it is worth while
	e := l.dial()
	e.awaitCarrier(RDMA)
	port := portOf(e.client)
	require.NoError(t, socket.Control(func(fd uintptr) { require.NoError(t, disconnect(fd)) }))
	conn := anchor.ConnOf(e.client.(*anchor.Handle))
	e.until(func() bool { return !conn.HasAnchor() && l.client.waitingKeepers.Load() == 0 })
	<-joins
	joins <- struct{}{} // after the keeper, which has waited longer
	assert.Equal(t, port, portOf(e.client))
	e.exchange()
}

// disconnect resets a TCP connection under its owner.
func disconnect(fd uintptr) error {
	var unspecified unix.RawSockaddrAny
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified)); errno != 0 {
		return errno
	}
	return nil
}
