package negotiate

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// stallInvited dials ln, whose program is in Accept, and never comes to the door.
func stallInvited(t *testing.T, ln net.Listener, kind markKind) *net.TCPConn {
	client := dialMarked(t, ln, mark{SHM, kind})
	invitation := invite(client)
	t.Cleanup(func() { invitation.withdraw() })
	readGreeting(t, client)
	return client
}

func awaitPull(t *testing.T, ln net.Listener, want func(*listener) bool) {
	t.Helper()
	l := negotiator(ln)
	require.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return want(l)
	}, patience, time.Millisecond)
}

func TestSharedListenerStopsPullingOnceAcceptHasAnEarlierConnection(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	p.sharedGrace = time.Hour
	ln := p.listen(ListenConfig{})
	earlier := p.dialByHand(SHM, ln)
	heir := inherit(t, ln)
	accepted := background(t, ln.Accept)
	awaitPull(t, ln, func(l *listener) bool { return l.reserved })
	require.NoError(t, earlier.join())
	server, err := accepted()
	requireTransport(t, SHM, closing(t, server, err))

	awaitPull(t, ln, func(l *listener) bool { return l.hurry == nil })
	requireExactStreams(t, dialPlain(t, ln), accept(t, heir))
}

func TestStalledDialAtASharedPortDoesNotDelayTheNext(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	p.sharedGrace = time.Hour
	ln := p.adopt(listenPlain(t), ListenConfig{})
	accepted := background(t, ln.Accept)
	stalled, next := stallInvited(t, ln, invited), dialPlain(t, ln)
	server, err := accepted()
	requireExactStreams(t, stalled, closing(t, server, err))
	requireExactStreams(t, next, accept(t, ln))
}

func TestStalledBareDialAtASharedPortDelaysNeitherTheNextNorClose(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	p.sharedGrace = time.Hour
	ln := p.adopt(listenPlain(t), ListenConfig{})
	accepted := background(t, ln.Accept)
	stalled, next := stallInvited(t, ln, invitedBare), dialPlain(t, ln)
	server, err := accepted()
	requireExactStreams(t, next, closing(t, server, err))
	_, err = background(t, func() (net.Conn, error) { return nil, ln.Close() })()
	require.NoError(t, err)
	requireReset(t, stalled)
}

// Servers that look up from Accept now and then do so with a deadline.
func TestAcceptDeadlineAtASharedPortSparesABareDial(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).unhurried()
	ln := p.adopt(listenPlain(t), ListenConfig{})
	accepted := background(t, ln.Accept)
	tcp := dialMarked(t, ln, mark{SHM, invitedBare})
	defer invite(tcp).withdraw()
	g := readGreeting(t, tcp)
	setDeadline(t, ln, -time.Second)
	_, err := accepted()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, p.joinBareByHand(SHM, ln, &g))
	assert.IsType(t, new(holdingConn), accept(t, ln))
}

func (p process) joinBareByHand(transport Transport, ln net.Listener, g *greeting) error {
	r := route{host: p.Host, transport: transport, timeout: patience, serial: 1}
	r.first.remote = addrPortOf(ln.Addr()).Addr()
	r.learn(g)
	s, err := r.dial(p.ctx, r.first, r.ticket(false), nil)
	if err != nil {
		return err
	}
	p.t.Cleanup(s.Reset)
	return join(p.ctx, s, transport, &g.secret, 1, termBare)
}

func TestBareDialStartsAgainWhenTheProcessThatGreetedItLeaves(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}).unhurried() }
	ln, cfg := spawn().listen(ListenConfig{}), patient
	leaving, p := inherit(t, ln), spawn()
	cfg.Transports = []Transport{SHM}
	dialed := background(t, func() (net.Conn, error) { return p.Dial("tcp", ln.Addr().String(), cfg) })
	closedDoor := greeting{secret: newSecret(), door: addrPortOf(resolved(t, closedPort(t))).Port()}
	require.NoError(t, send(accept(t, leaving), closedDoor.encode()...))

	accepted := background(t, ln.Accept)
	client, err := dialed()
	closing(t, client, err)
	server, err := accepted()
	requireExactStreams(t, client, closing(t, server, err))
}

func TestBareDialFromAfarIsHeldAfterAHoldInVain(t *testing.T) {
	host, cfg := HostConfig{RDMA: newAdapter(t)}, patient
	ln := newProcess(t, host).unhurried().adopt(listenPlain(t), ListenConfig{})
	l := negotiator(ln)
	l.mu.Lock()
	l.holdsResume = time.Now().Add(time.Hour)
	l.mu.Unlock()
	cfg.Transports = []Transport{RDMA}
	client, server := newProcess(t, host).afar().connect(ln, cfg)
	assert.IsType(t, new(holdingConn), server)
	requireExactStreams(t, client, server)
}

func TestBacklogBoundsTheBareDialsThatAreSetAside(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	p.sharedGrace = time.Hour
	ln := p.adopt(listenPlain(t), ListenConfig{Backlog: 1, Options: Options{Transports: []Transport{SHM}}})
	background(t, ln.Accept)
	first, second := stallInvited(t, ln, invitedBare), stallInvited(t, ln, invitedBare)
	stallInvited(t, ln, invitedBare)
	requireReset(t, second)
	require.NoError(t, first.Close())
	awaitPull(t, ln, func(l *listener) bool { return l.setAside == 0 })
}

func TestBareDialOutlastsAPortChangingHands(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		only := Options{Transports: []Transport{transport}}
		for _, ends := range [][2]Options{{only, {}}, {{}, only}} {
			dial, listen := patient, ListenConfig{Options: ends[1]}
			dial.Options = ends[0]
			old, p := spawn().unhurried().listen(listen), spawn().unhurried()
			socket := inherit(t, old)
			p.connect(old, dial)
			require.NoError(t, old.Close())
			dialed := background(t, func() (net.Conn, error) { return p.Dial("tcp", socket.Addr().String(), dial) })
			require.Eventually(t, func() (vacant bool) {
				p.habits.update(addrPortOf(socket.Addr()), func(k *habit) { vacant = !k.vacantSince.IsZero() })
				return vacant
			}, patience, time.Millisecond)
			accepted := background(t, spawn().unhurried().adopt(socket, listen).Accept)
			client, err := dialed()
			assert.IsType(t, new(holdingConn), closing(t, client, err))
			server, err := accepted()
			requireExactStreams(t, client, closing(t, server, err))
		}
	})
}

func TestAcceptDeadlineSparesADialThatHasYetToInvite(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).unhurried()
	pulled := make(chan struct{})
	p.arrivalTTL = func(tcp *net.TCPConn, ipv4 bool) int {
		pulled <- struct{}{}
		<-pulled
		return arrivalTTL(tcp, ipv4)
	}
	ln := p.adopt(listenPlain(t), ListenConfig{})
	accepted := background(t, ln.Accept)
	client := dialMarked(t, ln, mark{SHM, invited})
	<-pulled
	setDeadline(t, ln, -time.Second)
	awaitPull(t, ln, func(l *listener) bool { l.hurry(); return true })
	pulled <- struct{}{}
	time.Sleep(brief) // in which the listener looks in vain
	defer invite(client).withdraw()
	readGreeting(t, client)
	server, err := accepted()
	requireExactStreams(t, client, closing(t, server, err))
}

func TestAcceptDeadlineSparesABareOfferFromBeforeThePortWasShared(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed().unhurried()
	ln := p.listen(ListenConfig{})
	accepted := background(t, ln.Accept)
	awaitPull(t, ln, func(l *listener) bool { return l.hurry != nil })
	s, err := p.makeOffer(SHM, addrPortOf(ln.Addr()), offer{offerTo(ln).flow, true})
	require.NoError(t, err)
	inherit(t, ln)
	g := readGreeting(t, dialMarked(t, ln, mark{transport: SHM}))
	setDeadline(t, ln, -time.Second)
	_, err = accepted()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, join(p.ctx, s, SHM, &g.secret, 0, termBare))
	assert.IsType(t, new(holdingConn), accept(t, ln))
}
