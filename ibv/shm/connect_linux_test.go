package shm

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func at(ip string, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(ip), port)
}

func TestListenersClashAndServeAsTCPDoes(t *testing.T) {
	type place struct {
		ip     string
		v6Only bool
	}
	exact4, other4, exact6 := place{ip: "127.0.0.1"}, place{ip: "127.0.0.2"}, place{ip: "::1"}
	any4, any6, dual := place{ip: "0.0.0.0"}, place{"::", true}, place{ip: "::"}
	serves := map[place][]place{
		exact4: {exact4}, other4: {other4}, exact6: {exact6},
		any4: {exact4, other4}, any6: {exact6}, dual: {exact4, other4, exact6},
	}
	for first, served := range serves {
		// A port below those that are picked, so that no other test process has it.
		ln := listenOnLowPort(t, first.ip, ibv.ListenOptions{IPv6Only: first.v6Only})
		port, taken := ln.Addr().Port(), map[place]bool{}
		for _, dst := range served {
			taken[dst] = true
		}
		for _, dst := range serves[dual] {
			if e, err := newProvider().Resolve(bounded(t), at(dst.ip, port), ibv.DialOptions{}); taken[dst] {
				require.NoError(t, err)
				require.NoError(t, e.Close())
			} else {
				require.ErrorIs(t, err, syscall.ECONNREFUSED, "%v to %v", dst, first)
			}
		}
		for second, wanted := range serves {
			clash := false
			for _, dst := range wanted {
				clash = clash || taken[dst]
			}
			rival, err := newProvider().Listen(at(second.ip, port), ibv.ListenOptions{IPv6Only: second.v6Only})
			if clash {
				require.ErrorIs(t, err, syscall.EADDRINUSE, "%v after %v", second, first)
			} else {
				require.NoError(t, err, "%v after %v", second, first)
				require.NoError(t, rival.Close())
			}
		}
	}
}

// listenOnLowPort takes a port that is reserved, for the test's duration,
// against other runs of this test.
func listenOnLowPort(t *testing.T, ip string, opts ibv.ListenOptions) ibv.Listener {
	reservation := must(openSocket(unix.SOCK_DGRAM))
	t.Cleanup(func() { closeAll(reservation) })
	port := uint16(700)
	for unix.Bind(reservation, name{port: port}.under("test")) != nil {
		port++
		require.Less(t, port, uint16(1000))
	}
	return listen(t, at(ip, port), opts)
}

func TestOnlyLocalAddressesAreReached(t *testing.T) {
	ln := listen(t, at("::", 0), ibv.ListenOptions{})
	p, foreign := newProvider(), at("203.0.113.77", ln.Addr().Port())
	_, err := p.Resolve(bounded(t), foreign, ibv.DialOptions{})
	require.ErrorIs(t, err, ibv.ErrNoRoute)
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	_, err = p.Listen(foreign, ibv.ListenOptions{})
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
	_, err = p.Resolve(bounded(t), at("127.0.0.1", foreign.Port()), ibv.DialOptions{Source: foreign})
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)

	first := resolve(t, p, at("::1", foreign.Port())).Device()
	for _, addr := range must(net.InterfaceAddrs()) {
		if ip := netip.MustParsePrefix(addr.String()).Addr(); ip.Is4() {
			require.True(t, must(isLocal(ip, 0)), ip)
			require.Same(t, first, resolve(t, p, netip.AddrPortFrom(ip, foreign.Port())).Device())
		}
	}
}

func TestConcurrentDialsShareALink(t *testing.T) {
	ln := listen(t, anyLoopback, ibv.ListenOptions{})
	providers := []*Provider{newProvider(), newProvider()}
	endpoints := make([]ibv.Endpoint, 1000)
	var wg sync.WaitGroup
	for i := range endpoints {
		wg.Go(func() { endpoints[i] = resolve(t, providers[i%2], ln.Addr()) })
	}
	wg.Wait()
	devices := map[ibv.Device]bool{}
	for _, e := range endpoints {
		devices[e.Device()] = true
	}
	assert.Len(t, devices, len(providers))
}

func TestClosedListenerKeepsConnectionsAndYieldsItsPort(t *testing.T) {
	r := newRigOn(t, listen(t, privateAddr(), ibv.ListenOptions{}))
	a, _ := r.connect(endless)
	late := r.prepare()
	require.NoError(t, r.listener.Close())

	require.ErrorIs(t, <-r.start(bounded(t), late, endless), syscall.ECONNREFUSED)
	_, err := r.provider.Resolve(bounded(t), privateAddr(), ibv.DialOptions{})
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	newRigWith(t, r.provider, listen(t, privateAddr(), ibv.ListenOptions{})).carries()

	r.server.post(0, 1)
	r.dialer.send(a, 0, 0, []byte("still here"))
	require.NoError(t, r.server.await(t, 1)[0].Err())
}

// Only a plain refusal makes a dial that joined the set-up try the next listener.
func TestDialerCaughtByCloseIsPlainlyRefused(t *testing.T) {
	ln, _ := listen(t, anyLoopback, ibv.ListenOptions{}).(*listener)
	require.NoError(t, ln.Close())
	dialing, accepted := socketPair()
	ln.admitDialer(accepted)

	s := &pendingRendezvous{socket: dialing, done: make(chan struct{}), waiters: 1}
	newProvider().runRendezvous(s)
	require.ErrorIs(t, s.err, errRefused)
}

func TestLinkOutlivesTheAcceptorsLastReference(t *testing.T) {
	r := newRig(t)
	_, b := r.connect(endless)
	b.close()
	r.server.close()
	r.server = nil
	r.carries()
}

func TestLinkEndsWithTheDialersLastReference(t *testing.T) {
	r := newRig(t)
	leakcheck.Check(t)
	e := resolve(t, r.provider, r.listener.Addr())
	require.NoError(t, e.Close())
}

func TestFullControlRingLosesNoDisconnect(t *testing.T) {
	r := newRig(t)
	var dialed, accepted []*conn
	for range 3 * controlSlots {
		a, b := r.connect(endless)
		dialed, accepted = append(dialed, a), append(accepted, b)
	}
	r.server.mu.Lock() // as if the process were stopped
	for _, a := range dialed {
		assert.NoError(t, a.Disconnect())
	}
	assert.True(t, r.dialer.control.overflowed.Load())
	r.server.mu.Unlock()
	for _, b := range accepted {
		receiveFrom(t, b.disconnected)
	}
}

func TestBacklogRefusesAndCancelReachesTheAcceptor(t *testing.T) {
	r := newRigOn(t, listen(t, anyLoopback, ibv.ListenOptions{Backlog: 1}))
	ln, _ := r.listener.(*listener)
	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	waiting := r.start(ctx, r.prepare(), endless)
	eventually(t, func() bool { return len(ln.requests) == 1 })
	full := <-r.start(ctx, r.prepare(), endless)
	require.ErrorIs(t, full, syscall.ECONNREFUSED)
	require.ErrorContains(t, full, "backlog is full")
	cancel()
	require.ErrorIs(t, <-waiting, context.Canceled)

	e := must(ln.Accept())
	r.server = newSide(e.Device())
	c := r.server.newConn(e)
	defer c.close()
	if err := e.Accept(c.params(endless)); err == nil {
		receiveFrom(t, c.disconnected)
	} else {
		require.ErrorIs(t, err, syscall.ECONNRESET)
	}
}

func TestStalledDialersKeepNobodyOut(t *testing.T) {
	r := newRig(t)
	var stalled []*socket
	for range maxInRendezvous + 1 {
		s, _, err := connect(r.listener.Addr())
		require.NoError(t, err)
		defer s.close()
		stalled = append(stalled, s)
	}
	r.carries()
	eventually(t, func() bool { return slices.ContainsFunc(stalled, (*socket).hungUp) })
	require.False(t, stalled[maxInRendezvous].hungUp(), "only a crowd cuts the wait short")
}

func TestStalledListenerHoldsOnlyItsOwnDials(t *testing.T) {
	leakcheck.Check(t)
	silent := must(bind(listenerName(privateAddr(), false)))
	defer silent.close()
	r := newRig(t)
	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	result := make(chan error)
	go func() {
		_, err := r.provider.Resolve(ctx, privateAddr(), ibv.DialOptions{})
		result <- err
	}()
	defer must(silent.socket.accept()).close()
	r.carries()
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
}

// Each limit lets the set-up go one step further.
func TestDialerOutOfDescriptorsNamesTheLimit(t *testing.T) {
	leakcheck.Check(t)
	server := startChild(t, anyLoopback, nil)
	for limit := uint64(0); ; limit++ {
		restore := setLimit(t, 0, unix.RLIMIT_NOFILE, limit)
		e, err := newProvider().Resolve(bounded(t), server.addr, ibv.DialOptions{})
		restore()
		if err == nil {
			require.NoError(t, e.Close())
			require.Positive(t, limit)
			return
		}
		requireLimit(t, err, "file descriptors", "RLIMIT_NOFILE")
	}
}

func TestListenerOutOfDescriptorsNamesTheLimit(t *testing.T) {
	server := startChild(t, anyLoopback, nil)
	open := must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", server.Process.Pid)))
	restore := setLimit(t, server.Process.Pid, unix.RLIMIT_NOFILE, uint64(len(open)))
	for range 3 {
		_, err := newProvider().Resolve(bounded(t), server.addr, ibv.DialOptions{})
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		requireLimit(t, err, "file descriptors at the shm listener", "RLIMIT_NOFILE")
	}
	restore()
	newRigOn(t, server).connectToChild()
}
