package shm

import (
	"context"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

// halfMet returns a listener's end of a rendezvous, and the dialer's socket.
func halfMet(t *testing.T, tick time.Duration) (*link, *socket) {
	p := newProvider()
	p.rendezvousTick = tick
	dialing, accepted := socketPair()
	l := newLink(p, accepted, place{})
	t.Cleanup(l.releaseResources)
	t.Cleanup(dialing.close)
	return l, dialing
}

// A negative tick is over before it is waited for, as after SIGSTOP.
func TestAnswerThatCameDuringAPauseIsTaken(t *testing.T) {
	l, dialing := halfMet(t, -time.Hour)
	own, memfd, err := createRegion(maxArenaSize, 0, regionSeals)
	require.NoError(t, err)
	own.unmap()
	defer closeAll(memfd)
	require.NoError(t, dialing.send(greeting(welcome).encode(), memfd))
	require.NoError(t, l.meetDialer(&listener{provider: l.provider}))
}

func TestSilentDialerIsDropped(t *testing.T) {
	l, _ := halfMet(t, time.Microsecond)
	require.ErrorContains(t, l.meetDialer(&listener{provider: l.provider}), "timeout")
}

// The dialers arrive all at once, as when a stopped listener resumes.
func TestCrowdOfDialersDropsNoneThatAnswers(t *testing.T) {
	p := newProvider()
	p.rendezvousTick = hangGuard
	ln := listenWith(t, p)
	var crowd []*link
	for range maxInRendezvous + 20 {
		s, _, err := connect(ln.Addr())
		require.NoError(t, err)
		l := newLink(newProvider(), s, place{})
		defer l.releaseResources()
		crowd = append(crowd, l)
	}
	eventually(t, ln.(*listener).crowded.Load)
	for _, l := range crowd {
		must(l.provider.hear(l.socket))
		require.NoError(t, l.askForLink(nil))
	}
	for _, l := range crowd {
		require.True(t, l.takesRequests())
	}
}

func TestProviderWorksInABubble(t *testing.T) {
	leakcheck.Check(t)
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.provider.withdrawPause = time.Microsecond
		r.carries()

		// Nobody answers this request, so each end's spin has to end by itself.
		ctx, cancel := context.WithCancel(t.Context())
		late := r.prepare()
		r.dialer.connectSpin.skips = 0
		result := r.start(ctx, late, endless)
		request := must(r.listener.Accept())
		cancel()
		require.ErrorIs(t, <-result, context.Canceled)
		require.NoError(t, request.Close())

		// So has the wait for a peer that is stuck in a copy.
		r.server.peer.copying.Store(1)
		for _, c := range r.conns {
			c.close()
		}
		require.NoError(t, r.dialer.srq.Close())
		require.ErrorContains(t, (<-r.dialer.removed).Cause, "stalled")
	})
}

func TestDialOutlivesAListenerThatHangsUp(t *testing.T) {
	old, p := must(bind(listenerName(privateAddr(), false))), newProvider()
	results := make(chan error, 2)
	dial := func() {
		e, err := p.Resolve(bounded(t), privateAddr(), ibv.DialOptions{})
		if err == nil {
			err = e.Close()
		}
		results <- err
	}
	go dial()
	caught := must(old.socket.accept())
	old.close()
	listen(t, privateAddr(), ibv.ListenOptions{})
	go dial()
	eventually(t, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.inRendezvous[place{currentNamespace(), listenerName(privateAddr(), false)}].waiters == 2
	})
	caught.close()
	require.NoError(t, <-results)
	require.NoError(t, <-results)
}

func TestListenerThatAlwaysHangsUpRefusesTheDial(t *testing.T) {
	rude, result := must(bind(listenerName(privateAddr(), false))), make(chan error)
	defer rude.close()
	go func() {
		_, err := newProvider().Resolve(bounded(t), privateAddr(), ibv.DialOptions{})
		result <- err
	}()
	for range maxRendezvousAttempts {
		must(rude.socket.accept()).close()
	}
	require.ErrorIs(t, <-result, syscall.ECONNREFUSED)
}

// Closing a socket is all that the listener sees of a killed process.
func TestDialersThatDieAtEveryStepHarmNobody(t *testing.T) {
	for _, p := range []*Provider{newProvider(), strictProvider()} {
		ln := listenWith(t, p).(*listener)
		for i := range 2 * maxInRendezvous {
			s, _, err := connect(ln.Addr())
			require.NoError(t, err)
			l := newLink(newProvider(), s, place{})
			for _, step := range []func(){
				func() { must(l.provider.hear(s)) },
				func() { require.NoError(t, s.tell(token{})) },
				func() { require.NoError(t, l.adopt(allVersions)) },
				func() { closeAll(must(l.offer())) },
			}[:i%5] {
				step()
			}
			l.releaseResources()
		}
		newRigOn(t, ln).carries()
		eventually(t, func() bool {
			ln.mu.Lock()
			defer ln.mu.Unlock()
			return len(ln.links) == 1 && len(ln.inRendezvous)+len(ln.rendezvousSlots) == 0
		})
		eventually(t, func() bool { return acceptedLinks(p) == 1 })
	}
}
