package shm

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// unswept returns a rig whose sweeps are left to the test.
func unswept(t *testing.T) *rig {
	server := newProvider()
	server.sweepPeriod = time.Hour
	ln := must(server.Listen(anyLoopback, ibv.ListenOptions{}))
	t.Cleanup(func() { _ = ln.Close() })
	r := newRigOn(t, ln)
	r.provider.sweepPeriod = time.Hour
	return r
}

func (s *side) ownWire() *ownWire {
	s.cqBell.mu.Lock()
	defer s.cqBell.mu.Unlock()
	return s.cqBell.wire
}

func (s *side) peersWire() int {
	s.peerCQ.mu.Lock()
	defer s.peerCQ.mu.Unlock()
	return s.peerCQ.wire
}

// wakeServer has a message end a Wait that has nothing else to end it.
func (r *rig) wakeServer(from *conn) {
	r.server.post(0, 1)
	require.NoError(r.t, r.server.cq.Arm())
	woken := make(chan []ibv.Completion)
	go func() {
		for {
			must(0, r.server.cq.Wait())
			must(0, r.server.cq.Arm())
			if got := r.server.pollOnce(); len(got) > 0 {
				woken <- got
				return
			}
		}
	}()
	r.dialer.send(from, 0, ibv.SendSignaled, []byte("ring"))
	r.dialer.pollOnce()
	receiveFrom(r.t, woken)
}

// wired returns a link on which the server has a wire.
func wired(t *testing.T) (*rig, *conn) {
	r := unswept(t)
	c, _ := r.connect(endless)
	for r.server.ownWire() == nil {
		r.wakeServer(c)
	}
	eventually(t, func() bool { return r.dialer.peersWire() >= 0 })
	return r, c
}

func TestOnlyABusyLinkHasAWire(t *testing.T) {
	outliveEarlierLinks(t)
	r, c := wired(t)
	used := ration.Descriptors.Used()
	r.server.sweep()
	require.NotNil(t, r.server.ownWire())
	r.wakeServer(c)
	r.server.sweep()
	r.dialer.sweep()
	r.dialer.sweep()
	require.Nil(t, r.server.ownWire())
	require.Negative(t, r.dialer.peersWire())
	require.Equal(t, used-2, ration.Descriptors.Used())
}

func TestRingArrivesWhicheverEndDropsTheWire(t *testing.T) {
	for name, drop := range map[string]func(*rig){
		"owner":  func(r *rig) { r.server.cqBell.dropWire() },
		"ringer": func(r *rig) { r.dialer.peerCQ.dropWire() },
	} {
		t.Run(name, func(t *testing.T) {
			r, c := wired(t)
			for range 30 {
				dropped := make(chan struct{})
				go func() { drop(r); close(dropped) }()
				r.wakeServer(c)
				<-dropped
				r.server.cqBell.forgetWakes()
				for range 2 * busyWakes {
					r.wakeServer(c)
				}
			}
		})
	}
}

func TestRingsThatFillTheLinksSocketAreNotLost(t *testing.T) {
	r := unswept(t)
	c, _ := r.connect(endless)
	for range 20 {
		for range 1000 {
			r.server.cqBell.arm()
			r.dialer.peerCQ.ring()
		}
		r.wakeServer(c)
		r.server.cqBell.forgetWakes()
	}
}

func TestWireIsEmptyWhileItsOwnerSleeps(t *testing.T) {
	r, _ := wired(t)
	w := r.server.ownWire()
	// The owner may have kept the peer's end, and can change its flags.
	require.NoError(t, unix.SetNonblock(r.dialer.peersWire(), false))
	for i, rings := range []int{1, 1, 2000, 1} { // more than the socket holds
		r.dialer.tx.mu.Lock()
		r.dialer.messagesAtRing -= uint64(i % 2 * 2 * turnMessages) // the ring keeps the core
		r.dialer.tx.mu.Unlock()
		for range rings {
			r.server.cqBell.arm()
			r.dialer.peerCQ.ring()
		}
		require.NoError(t, w.file.Raw.Control(func(socket uintptr) {
			require.True(t, ready(socket, unix.POLLIN))
			for looks := 0; w.rang(socket); looks++ {
				require.LessOrEqual(t, looks, rings/drainReads+1)
			}
			require.False(t, ready(socket, unix.POLLIN|unix.POLLRDHUP))
		}))
	}
}

func TestLinkIsBusyAfterMoreThanATurnOfMessages(t *testing.T) {
	var l link
	for _, c := range []struct {
		sent, received uint64
		busy           bool
	}{{1, 1, false}, {turnMessages, 0, false}, {turnMessages + 1, 0, true}, {1, turnMessages, true}, {1, 1, false}} {
		l.tx.sent += c.sent
		l.rx.head.Add(c.received)
		require.Equal(t, c.busy, l.busySinceRing(), c)
	}
}

func TestDescriptorSentOnAWireEndsTheLinkAndHoldsNobody(t *testing.T) {
	for _, flags := range []int{0, unix.MSG_OOB} {
		r, _ := wired(t)
		wire, lingering := r.dialer.peersWire(), lingeringSocket(t)
		if unix.Sendmsg(wire, []byte{0}, unix.UnixRights(lingering), nil, flags) != nil { // a kernel without MSG_OOB
			require.NoError(t, unix.Sendmsg(wire, []byte{0}, unix.UnixRights(lingering), nil, 0))
		}
		closeAll(lingering)

		done := make(chan struct{})
		go func() {
			defer close(done)
			for !r.server.ended() {
				must(0, r.server.cq.Wait())
			}
		}()
		receiveFrom(t, done)
		require.ErrorIs(t, receiveFrom(t, r.server.removed).Cause, unix.EPROTO)
	}
}

func TestQuietLinksShareTheirGoroutines(t *testing.T) {
	const peers = 20
	ln := listen(t, anyLoopback, ibv.ListenOptions{})
	before := runtime.NumGoroutine()
	for range peers {
		r := newRigOn(t, ln)
		r.carries()
		for parked := false; !parked; {
			parked = must(r.server.cq.(ibv.ParkingCQ).WaitOrPark(func() {}))
		}
	}
	// Each dialing provider has its watcher, and the listening one has one for all.
	eventually(t, func() bool { return runtime.NumGoroutine() <= before+peers+1+2 }) // two are eventually's
}
