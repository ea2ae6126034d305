package negotiate

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

const fewDescriptors = 256

func startServer(t *testing.T, network string, transports ...Transport) limited {
	return startLimited(t, order{Limits: descriptors(fewDescriptors), Listen: network, Transports: transports})
}

// requireFullAsNet requires a server that has met its limit to have done about as well as package net.
func requireFullAsNet(t *testing.T, full status) {
	t.Helper()
	_, oracle := startServer(t, plainNetwork).fill(fewDescriptors)
	t.Logf("served %d, and package net %d", full.Served, oracle.Served)
	require.Equal(t, oracle.AcceptError, full.AcceptError)
	// Its listener, door, spare, routes and two watchers stay, and one may be in use for a moment.
	require.GreaterOrEqual(t, full.Served, oracle.Served-8)
	require.Empty(t, full.Warnings)
}

func TestAServerAtItsLimitServesAboutAsManyProcessesAsNetAndRecovers(t *testing.T) {
	server := startServer(t, "tcp")
	conns := server.visit(100, "tcp")
	s := server.do(order{})
	require.LessOrEqual(t, s.Descriptors, s.Share)
	require.EqualValues(t, fewDescriptors/8, s.Share)
	linked := countOn(SHM, conns)
	require.Greater(t, linked, 16)
	require.Equal(t, map[string]int{"": linked, "no_memory": 100 - linked}, s.Reasons)
	requireReason(t, conns[99], ReasonNoMemory)
	require.ErrorContains(t, FallbackOf(conns[99]), "ulimit -n")

	conns = append(conns, server.visit(130, "tcp")...)
	extra, full := server.fill(30)
	requireFullAsNet(t, full)
	for _, conn := range conns {
		require.NoError(t, bounce(conn, 1000))
		requireReason(t, conn, ReasonNoMemory)
	}
	require.Zero(t, server.do(order{}).Moves["failed"])

	for _, conn := range conns[1:] {
		require.NoError(t, conn.Close())
	}
	require.NoError(t, bounce(extra[len(extra)-1], 1))
	useUntilOn(t, conns[0], SHM)
}

func TestAStormOfClientsFailsNoAcceptBeforeTheLimit(t *testing.T) {
	server := startServer(t, "tcp")
	conns := make([]net.Conn, fewDescriptors)
	var storm sync.WaitGroup
	for i := range conns {
		peer := newPeer(t)
		storm.Go(func() {
			conn, err := peer.Dial("tcp", server.addr, DialConfig{})
			if conns[i] = conn; assert.NoError(t, err) {
				t.Cleanup(func() { _ = conn.Close() })
			}
		})
	}
	storm.Wait()
	requireFullAsNet(t, server.await(func(s status) bool { return s.AcceptError != "" }))
	for _, conn := range conns { // each makes room for one that waits
		storm.Go(func() {
			assert.NoError(t, bounce(conn, 1000))
			assert.NoError(t, conn.Close())
		})
	}
	storm.Wait()
}

func TestAcceptTakesTheDescriptorsOfStoppedPeers(t *testing.T) {
	server := startServer(t, "tcp")
	peers := startLimited(t, order{Dial: server.addr, Count: 20, Apart: true, Echo: true})
	require.Equal(t, 20, peers.do(order{Echo: true}).Reasons[""])
	require.NoError(t, peers.Cmd.Process.Signal(syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, peers.Cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))

	server.do(order{Hog: fewDescriptors}) // so no high number gives warning
	conns, full := server.fill(30)
	require.GreaterOrEqual(t, full.Served, 20+20)
	require.NoError(t, bounce(conns[19], 1))

	require.NoError(t, peers.Cmd.Process.Signal(syscall.SIGCONT))
	peers.await(func(s status) bool { return s.Reasons["no_memory"] == 20 })
	require.Empty(t, peers.do(order{Echo: true}).Warnings)
	s := server.do(order{})
	require.Positive(t, s.Moves["yielded"])
	require.Empty(t, s.Warnings)
}

func TestAcceptTakesTheDescriptorsOfDialersThatStall(t *testing.T) {
	server := startServer(t, "tcp")
	_, port, _ := net.SplitHostPort(server.addr)
	for range 3 {
		stalled, err := net.Dial("unixpacket", "@rnet-shm/"+port+"/127.0.0.1")
		_, err = closing(t, stalled, err).Read(make([]byte, 256))
		require.NoError(t, err)
	}
	server.do(order{Hog: fewDescriptors})
	_, full := server.fill(10)
	require.GreaterOrEqual(t, full.Served, 3)
}

func TestAServerThatIsNotInAcceptKeepsItsDescriptorsAndNoDialWaits(t *testing.T) {
	for name, apart := range map[string]bool{"one process": false, "many": true} {
		t.Run(name, func(t *testing.T) {
			server := startLimited(t, order{Limits: descriptors(fewDescriptors / 2), Listen: "tcp", Lazy: true})
			before, peer := server.countOpen(), newPeer(t)
			for range fewDescriptors / 2 {
				if apart {
					peer = newPeer(t)
				}
				peer.firstAnswerWait = patience
				conn, err := peer.Dial("tcp", server.addr, patient)
				_, waited := closing(t, conn, err).(*lateGreetingConn)
				require.False(t, waited)
			}
			require.LessOrEqual(t, server.countOpen()-before, 2*fewDescriptors/2/8+4, "a share each for links and connections")
		})
	}
}

func TestDialsThatShareARefusalAreAllGreeted(t *testing.T) {
	server := startLimited(t, order{Limits: map[int]uint64{unix.RLIMIT_FSIZE: 1 << 20}, Listen: "tcp", Lazy: true})
	peer := newPeer(t)
	peer.firstAnswerWait = patience
	var dials sync.WaitGroup
	for range 30 {
		dials.Go(func() {
			if conn, err := peer.Dial("tcp", server.addr, patient); assert.NoError(t, err) {
				assert.IsType(t, new(anchor.Handle), conn)
				t.Cleanup(func() { _ = conn.Close() })
			}
		})
	}
	dials.Wait()
}

func TestAFullServerKeepsTheDescriptorWithWhichItTurnsDialersAway(t *testing.T) {
	server := startLimited(t, order{Limits: descriptors(fewDescriptors), Listen: "tcp", Lazy: true, Hog: fewDescriptors})
	full := server.countOpen()
	_, port, _ := net.SplitHostPort(server.addr)
	dialer, err := net.Dial("unixpacket", "@rnet-shm/"+port+"/127.0.0.1")
	require.NoError(t, closing(t, dialer, err).(*net.UnixConn).CloseWrite())
	_, err = io.ReadAll(dialer)
	require.NoError(t, err)
	require.Eventually(t, func() bool { return server.countOpen() == full }, patience, time.Millisecond)
}

func TestLinksGiveWayBeforeTheLimit(t *testing.T) {
	server := startServer(t, "tcp")
	server.visit(10, "tcp")
	server.do(order{Hog: fewDescriptors*7/8 + 2})
	server.visit(1, "tcp")
	s := server.await(func(s status) bool { return s.Reasons["no_memory"] >= 1+3 })
	require.Positive(t, s.Reasons[""], "only as many as it takes")
	require.Empty(t, s.AcceptError)
}

func TestTheLinkThatWasLastUsedIsShedLastThoughItOnlyReceives(t *testing.T) {
	server := newPeer(t)
	ln := server.listen(ListenConfig{})
	sender, receiver := newPeer(t).connect(ln, patient)
	_, idle := newPeer(t).connect(ln, patient)
	for carrier := ""; carrier != "shm"; {
		require.NoError(t, send(sender, 1))
		requireNext(t, receiver, 1)
		stats, _ := StatsOf(sender)
		carrier = stats.Carrier
	}
	awaitRelease(server.shed(1)[0])
	require.Eventually(t, func() bool { return TransportOf(idle) == TCP }, patience, time.Millisecond)
	requireTransport(t, SHM, receiver)
}

func TestBusyConnectionsLoseNoByteAsTheirLinksGiveWay(t *testing.T) {
	server := startServer(t, "tcp")
	conns := server.visit(4, "tcp")
	var traffic sync.WaitGroup
	var done atomic.Bool
	defer traffic.Wait()
	defer done.Store(true)
	for i, conn := range conns {
		traffic.Go(func() {
			for !done.Load() && assert.NoError(t, bounce(conn, 64<<(4*i))) {
			}
		})
	}
	for range 2 {
		server.await(func(s status) bool { return s.Reasons[""] == len(conns) })
		server.do(order{Hog: fewDescriptors - 4})
		trigger, err := net.Dial("tcp", server.addr)
		require.NoError(t, bounce(closing(t, trigger, err), 1))
		server.await(func(s status) bool { return s.Reasons[""] == 0 })
		server.do(order{Hog: -1})
	}
	require.Zero(t, server.do(order{}).Moves["failed"])
}

func TestABusyConnectionTakesAnIdleLinksPlace(t *testing.T) {
	server := startServer(t, "tcp")
	conns := server.visit(40, "tcp")
	linked, busy := countOn(SHM, conns), conns[39]
	requireReason(t, busy, ReasonNoMemory)
	useUntilOn(t, busy, SHM)
	s := server.await(func(s status) bool { return s.Reasons[""] == linked })
	require.LessOrEqual(t, s.Descriptors, s.Share)
	require.Empty(t, s.Warnings)
}

func TestOnlySteadyTrafficIsBusyEnoughForALink(t *testing.T) {
	now := time.Now()
	for calls, want := range map[int64]bool{2: false, 20: false, 100: true} {
		k := keeper{route: route{transport: SHM}, firstCall: now.Add(-time.Second), traffic: now, calls: calls}
		assert.Equal(t, want, k.wasBusy(now), calls)
	}
}

func TestOneRefusalAnswersForEveryConnectionToADoor(t *testing.T) {
	r := route{host: newPeer(t).Host, transport: SHM, door: 1, first: pair{remote: serverFabricAddr}, timeout: patience}
	key, full := linkRequest{door: netip.AddrPortFrom(serverFabricAddr, 1)}, &ibv.LimitError{}
	r.host.refusals.recent = map[linkRequest]refusal{key: {full, time.Now().Add(time.Hour)}}
	_, err := r.dialLink(t.Context(), false)
	require.Same(t, full, err)
	_, err = r.dialLink(t.Context(), true)
	require.ErrorIs(t, err, ibv.ErrNoRoute, "a busy connection asks for itself")
}

func TestTheShareNeverRefusesOrShedsABarePath(t *testing.T) {
	for name, c := range map[string]struct {
		network        string
		server, client []Transport
	}{
		"network shm":              {network: "shm"},
		"the listener forbids TCP": {network: "tcp", server: []Transport{SHM}},
		"the dialer forbids TCP":   {network: "tcp", client: []Transport{SHM}},
	} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t, c.network, c.server...)
			conns := server.visit(50, c.network, c.client...)
			server.addr = server.do(order{Listen: "tcp"}).Addrs[1]
			requireReason(t, server.visit(1, "tcp")[0], ReasonNoMemory)
			server.fill(fewDescriptors)
			for _, conn := range conns {
				require.NoError(t, bounce(conn, 1000))
			}
			requireTransport(t, SHM, conns...)
		})
	}
}

func TestALinkThatCarriesABarePathTooIsKept(t *testing.T) {
	server, peer := startServer(t, "tcp"), newPeer(t)
	var conns []net.Conn
	for _, transports := range [][]Transport{nil, {SHM}} {
		conn, err := peer.Dial("tcp", server.addr, DialConfig{Options: Options{Transports: transports}})
		conns = append(conns, closing(t, conn, err))
	}
	server.fill(fewDescriptors)
	for _, conn := range conns {
		require.NoError(t, bounce(conn, 1000))
	}
	requireTransport(t, SHM, conns...)
}

func TestABareDialOutlivesTheSheddingOfItsLink(t *testing.T) {
	server, client := newPeer(t), newPeer(t)
	var sheds atomic.Bool
	ln := server.listen(ListenConfig{Admit: func(netip.AddrPort) bool {
		if sheds.Swap(false) {
			assert.Len(t, server.shed(1), 1)
		}
		return true
	}})
	tied, _ := client.connect(ln, patient)
	requireTransport(t, SHM, tied)
	sheds.Store(true)
	dialed, accepted := client.connect(ln, DialConfig{Options: Options{Transports: []Transport{SHM}}, NegotiationTimeout: patience})
	require.False(t, sheds.Load())
	requireExactStreams(t, dialed, accepted)
}

func TestADialerKeepsToItsShareAndGivesWayToo(t *testing.T) {
	client := startLimited(t, order{Limits: descriptors(64)})
	var ln net.Listener
	for range 10 {
		ln = newPeer(t).listen(ListenConfig{})
		accepted := background(t, ln.Accept)
		client.do(order{Dial: ln.Addr().String()})
		conn, err := accepted()
		closing(t, conn, err)
	}
	s := client.do(order{})
	require.LessOrEqual(t, s.Descriptors, s.Share)
	linked := s.Reasons[""]
	require.Equal(t, map[string]int{"": linked, "no_memory": 10 - linked}, s.Reasons)
	require.Positive(t, linked)

	client.do(order{Hog: 64})
	s = client.try(order{Dial: listenPlain(t).Addr().String(), Count: 64})
	require.Equal(t, "socket: too many open files", s.Error)
	require.GreaterOrEqual(t, s.Open, 10+linked)
}

func TestListenersKeepToTheirShare(t *testing.T) {
	server := startLimited(t, order{Limits: descriptors(fewDescriptors), Listen: "tcp", Count: 100, Transports: []Transport{SHM, TCP}})
	s := server.do(order{})
	require.LessOrEqual(t, s.Descriptors, s.Share/2+1, "and one that they have in common")
	require.Contains(t, s.Warnings, "ulimit -n")
	requireTransport(t, SHM, server.visit(1, "tcp")...)
	server.addr = s.Addrs[99]
	requireTransport(t, TCP, server.visit(1, "tcp")...)
	require.Equal(t, 1, server.do(order{}).Reasons["no_memory"])
}

func TestAListenerGivesItsShareBack(t *testing.T) {
	before := ration.ListenerDescriptors.Used()
	ln := newPeer(t).listen(ListenConfig{})
	require.Greater(t, ration.ListenerDescriptors.Used(), before)
	require.NoError(t, ln.Close())
	require.Equal(t, before, ration.ListenerDescriptors.Used())
}

func TestOtherLimitsAtEitherEndLeaveAConnectionOnTCP(t *testing.T) {
	for remedy, limits := range map[string]map[int]uint64{
		"ulimit -v": {unix.RLIMIT_AS: 200 << 20},
		"ulimit -f": {unix.RLIMIT_FSIZE: 1 << 20},
	} {
		t.Run(remedy+" at the listener", func(t *testing.T) {
			server := startLimited(t, order{Limits: limits, Listen: "tcp"})
			conn := server.visit(1, "tcp")[0]
			requireReason(t, conn, ReasonNoMemory)
			require.ErrorContains(t, FallbackOf(conn), remedy)
			s := server.do(order{})
			require.Equal(t, map[string]int{"no_memory": 1}, s.Reasons)
			require.Empty(t, s.AcceptError+s.Warnings)
		})
		t.Run(remedy+" at the dialer", func(t *testing.T) {
			ln := newPeer(t).listen(ListenConfig{})
			s := startLimited(t, order{Limits: limits, Dial: ln.Addr().String()}).do(order{})
			require.Equal(t, map[string]int{"no_memory": 1}, s.Reasons)
			conn := accept(t, ln)
			requireReason(t, conn, ReasonNoMemory)
			require.ErrorContains(t, FallbackOf(conn), "at the shm dialer")
			require.ErrorContains(t, FallbackOf(conn), remedy)
		})
	}
}

func TestLinksGiveWayToAProgramThatWantsTheAddressSpace(t *testing.T) {
	const room = 1 << 30
	server := startLimited(t, order{Limits: map[int]uint64{unix.RLIMIT_AS: room}, Listen: "tcp"})
	conns := server.visit(20, "tcp")
	linked := countOn(SHM, conns)
	require.Positive(t, linked)
	require.Less(t, linked, len(conns))
	server.do(order{Map: room - int64(linked)*44<<20 - 200<<20})
	server.await(func(s status) bool { return s.Reasons[""] < linked })
	for _, conn := range conns {
		require.NoError(t, bounce(conn, 1000))
	}
}

func TestLinksGiveWayWhileMemoryStaysPastItsShare(t *testing.T) {
	server := startLimited(t, order{Listen: "tcp"})
	conns := server.visit(3, "tcp")
	server.do(order{Memory: ration.Memory.Share()})
	refused := server.visit(1, "tcp")[0]
	require.ErrorContains(t, FallbackOf(refused), "out of memory that rnet may use")
	s := server.await(func(s status) bool { return s.Reasons[""] <= 1 })
	require.Equal(t, 1, s.Reasons[""], "one link always fits")
	for _, conn := range conns {
		require.NoError(t, bounce(conn, 1000))
	}
}

func TestALinkThatGrowsFarPastTheShareEndsAtOnce(t *testing.T) {
	server := startLimited(t, order{Listen: "tcp"})
	conns := server.visit(3, "tcp")
	bare := server.visit(1, "tcp", SHM)[0]
	server.do(order{Memory: 2 * ration.Memory.Share()})
	require.NoError(t, bounce(bare, 8<<20))
	require.NoError(t, bounce(conns[2], 8<<20))
	server.do(order{Memory: -2 * ration.Memory.Share()})
	require.ErrorContains(t, FallbackOf(conns[2]), "out of memory that rnet may use")
	require.Less(t, statsOf(conns[2]).BytesSent-statsOf(conns[2]).TCPBytesSent, uint64(8<<20))
	requireTransport(t, SHM, bare)
	require.Zero(t, server.do(order{}).Moves["failed"])
}

func TestTheLastLinkEndsIfItRegrowsAfterEveryTrim(t *testing.T) {
	server := startLimited(t, order{Listen: "tcp"})
	conn := server.visit(1, "tcp")[0]
	server.do(order{Memory: ration.Memory.Share()})
	for sent := 0; FallbackOf(conn) == nil; sent += 8 << 20 {
		require.Less(t, sent, 1<<30)
		require.NoError(t, bounce(conn, 8<<20))
	}
	require.ErrorContains(t, FallbackOf(conn), "out of memory that rnet may use")
}

func TestALargeLinkIsShedForMemoryBeforeAnIdleOne(t *testing.T) {
	server := newPeer(t)
	ln := server.listen(ListenConfig{})
	_, idle := newPeer(t).connect(ln, patient)
	large := newPeer(t).dialEcho(ln, patient)
	large.awaitCarrier(SHM)
	large.until(func() bool { return server.peers()[1].Memory > 4*server.peers()[0].Memory })
	server.shedForMemory(1)
	require.Eventually(t, func() bool { return server.anchored.ReadUse().WithoutPath == 1 }, patience, time.Millisecond)
	requireTransport(t, SHM, idle)
}

func TestTheProgramsControlIsNotRunAgainForItsOwnEMFILE(t *testing.T) {
	p, calls := newPeer(t), 0
	ln := p.listen(ListenConfig{})
	_, err := p.Dial("tcp", ln.Addr().String(), DialConfig{Net: net.Dialer{ControlContext: func(context.Context, string, string, syscall.RawConn) error {
		calls++
		return syscall.EMFILE
	}}})
	require.ErrorIs(t, err, syscall.EMFILE)
	require.Equal(t, 1, calls)
}
