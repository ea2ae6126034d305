package negotiate

import (
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/engine/wire"
)

var reusePort = net.ListenConfig{Control: setOption(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)}

// inherit returns a plain listener on ln's socket.
func inherit(t *testing.T, ln net.Listener) net.Listener {
	file, err := ln.(SocketListener).File()
	require.NoError(t, err)
	defer file.Close()
	heir, err := net.FileListener(file)
	return closing(t, heir, err)
}

// unhurried leaves no wait at a shared port that a busy machine could outlast.
func (p process) unhurried() process {
	p.sharedGrace, p.sharedWait, p.joinGrace, p.afarAge = patience, patience, patience, patience
	p.crowdedAge = patience
	return p
}

// afar makes every destination seem to be on another host.
func (p process) afar() process {
	p.onThisHost = func(netip.AddrPort) bool { return false }
	return p
}

func (p process) listenAlso(ln net.Listener) net.Listener {
	also, err := p.Listen("tcp", ln.Addr().String(), ListenConfig{Net: reusePort})
	return closing(p.t, also, err)
}

func holds(ln net.Listener, transport Transport) bool {
	l := negotiator(ln)
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.streams[transport] != nil
}

func TestEveryHeirOfASocketGivesPaths(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		first := spawn().unhurried().listen(ListenConfig{})
		p := spawn().unhurried()
		for _, ln := range []net.Listener{first, spawn().unhurried().adopt(inherit(t, first), ListenConfig{}), first} {
			client, server := p.connect(ln, patient)
			requireTransport(t, transport, client, server)
			requireExactStreams(t, client, server)
			requireNoNegotiation(t, negotiator(first))
		}
		assert.Zero(t, p.Fallbacks()["unproven"])
	})
}

func TestEveryListenerOnAReusedPortGivesPaths(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		first := spawn().unhurried().listen(ListenConfig{Net: reusePort})
		listeners := []net.Listener{first, spawn().unhurried().listenAlso(first), spawn().unhurried().listenAlso(first)}
		servers, takers := make(chan net.Conn), make(chan int, 1)
		for i, ln := range listeners {
			go func() {
				for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
					takers <- i
					servers <- conn
				}
			}()
		}
		for p, seen := spawn().unhurried(), map[int]bool{}; len(seen) < len(listeners); {
			client, server := p.dial(first, patient), closing(t, <-servers, nil)
			seen[<-takers] = true
			requireTransport(t, transport, client, server)
			requireExactStreams(t, client, server)
		}
	})
}

func TestDialThatAPlainProgramAcceptsDoesNotStall(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		ln := spawn().unhurried().listen(ListenConfig{})
		plain, p := inherit(t, ln), spawn()
		client, server := p.connect(plain, DialConfig{NegotiationTimeout: time.Hour})
		requireReason(t, client, ReasonUnproven)
		requireExactStreams(t, client, server)

		// Later dials do not wait at all, and the port is not written off.
		p.sharedWait = time.Hour
		p.habits.update(addrPortOf(ln.Addr()), func(k *habit) {
			require.False(t, k.waitsResume.IsZero())
			k.waitsResume = time.Now().Add(time.Hour)
		})
		for range 2 * promptFailureRun {
			client, server = p.connect(plain, DialConfig{NegotiationTimeout: time.Hour})
			requireExactStreams(t, client, server)
		}
		client, server = p.connect(ln, patient)
		awaitTransport(t, transport, client, server)
	})
}

func TestPathJoinsWhenASharedPortAcceptsLate(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		ln := spawn().adopt(listenPlain(t), ListenConfig{})
		client := spawn().dial(ln, DialConfig{NegotiationTimeout: time.Hour})
		kernel, _ := PartsOf(client)
		require.NotNil(t, kernel)
		require.NoError(t, send(client, 'a'))
		_, err := readRaw(t, client.(syscall.Conn), false, func() {})
		require.ErrorIs(t, err, unix.EAGAIN)

		server := accept(t, ln)
		awaitTransport(t, transport, client, server)
		requireNext(t, server, 'a')
		requireExactStreams(t, client, server)
	})
}

func TestBothEndsHaveThePathWhenASharedPortAccepts(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		ln, p := spawn().unhurried().adopt(listenPlain(t), ListenConfig{}), spawn()
		for range 20 {
			client := p.dial(ln, patient)
			requireTransport(t, transport, accept(t, ln), client)
		}
	})
}

func TestDescriptorRulesTheGreetingOut(t *testing.T) {
	for name, take := range map[string]func(net.Conn) (*os.File, error){
		"File": func(conn net.Conn) (*os.File, error) { return conn.(interface{ File() (*os.File, error) }).File() },
		"Control": func(conn net.Conn) (file *os.File, err error) {
			control(conn.(syscall.Conn), func(fd int) {
				fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
				file = os.NewFile(uintptr(fd), "copy")
			})
			return file, err
		},
	} {
		check := func(t *testing.T, ln net.Listener, p process) {
			client := p.dial(ln, patient)
			file, err := take(client)
			taken, err := net.FileConn(closing(t, file, err))
			require.NoError(t, client.Close())
			server := accept(t, ln)
			require.ErrorIs(t, FallbackOf(server), errUninvited)
			requireExactStreams(t, closing(t, taken, err), server)
		}
		t.Run(name, func(t *testing.T) {
			onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
				check(t, spawn().adopt(listenPlain(t), ListenConfig{}), spawn())
			})
		})
		t.Run(name+" from afar", func(t *testing.T) {
			host := HostConfig{RDMA: newAdapter(t)}
			check(t, newProcess(t, host).adopt(listenPlain(t), ListenConfig{}), newProcess(t, host).afar())
		})
	}
}

func TestClientThatHasClosedIsNotGreeted(t *testing.T) {
	host := HostConfig{RDMA: newAdapter(t)}
	for _, p := range []process{newProcess(t, host), newProcess(t, host).afar()} {
		ln := newProcess(t, host).adopt(listenPlain(t), ListenConfig{})
		client := p.dial(ln, patient)
		require.NoError(t, send(client, []byte("goodbye")...))
		require.NoError(t, client.Close())
		server := accept(t, ln)
		require.ErrorIs(t, FallbackOf(server), errUninvited)
		requireStream(t, server, "goodbye")
	}
}

func TestPlainClientWithAMarkGetsNoByteFromASharedPort(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		ln := spawn().adopt(listenPlain(t), ListenConfig{})
		for m := range markTTLs {
			requireExactStreams(t, dialMarked(t, ln, m), accept(t, ln))
		}
	})
}

func TestFromAfarOnlyTheHolderGivesPaths(t *testing.T) {
	host := HostConfig{RDMA: newAdapter(t)}
	holder := newProcess(t, host).unhurried().listen(ListenConfig{})
	other := newProcess(t, host).unhurried().adopt(inherit(t, holder), ListenConfig{})
	p := newProcess(t, host).afar()

	client, server := p.connect(other, DialConfig{NegotiationTimeout: time.Hour})
	requireReason(t, client, ReasonUnproven)
	requireExactStreams(t, client, server)

	client = p.dial(holder, patient)
	require.NoError(t, send(client, 'a'))
	server = accept(t, holder)
	awaitTransport(t, RDMA, client, server)
	requireNext(t, server, 'a')
	requireExactStreams(t, client, server)

	require.NoError(t, holder.Close())
	require.Eventually(t, func() bool { return holds(other, RDMA) }, patience, time.Millisecond)
	client, server = p.connect(other, patient)
	awaitTransport(t, RDMA, client, server)
}

func TestHeirTakesOverBothTransports(t *testing.T) {
	adapter := newAdapter(t)
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t), RDMA: adapter}).unhurried() }
	for name, succeed := range map[string]func(old net.Listener) net.Listener{
		"descriptor":   func(old net.Listener) net.Listener { return spawn().adopt(inherit(t, old), ListenConfig{}) },
		"SO_REUSEPORT": func(old net.Listener) net.Listener { return spawn().listenAlso(old) },
	} {
		old := spawn().listen(ListenConfig{Net: reusePort})
		heir := succeed(old)
		require.NoError(t, old.Close())
		require.Eventually(t, func() bool { return holds(heir, SHM) && holds(heir, RDMA) }, patience, time.Millisecond, name)
		for _, transport := range fastTransports {
			cfg := patient
			cfg.Transports = []Transport{transport, TCP}
			client, server := spawn().afar().connect(heir, cfg)
			requireTransport(t, transport, client, server)
		}
	}
}

func TestDialWhileAPortChangesHandsGetsItsPath(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		old, p := spawn().unhurried().listen(ListenConfig{}), spawn()
		socket := inherit(t, old)
		p.connect(old, patient)
		require.NoError(t, old.Close())
		client := p.dial(socket, patient)
		awaitTransport(t, transport, accept(t, spawn().adopt(socket, ListenConfig{})), client)
	})
}

func TestPortThatHasGonePlainIsForgotten(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) }
	old, p := spawn().listen(ListenConfig{}), spawn()
	plain := inherit(t, old)
	p.connect(old, patient)
	require.NoError(t, old.Close())
	client, server := p.connect(plain, patient)
	requireExactStreams(t, client, server)
	p.habits.update(addrPortOf(plain.Addr()), func(k *habit) { k.vacantSince = k.vacantSince.Add(-maxVacancy) })
	client, _ = p.connect(plain, patient)
	assert.IsType(t, new(net.TCPConn), client)
}

func TestSharedListenerPullsOnlyForAccept(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		ln := spawn().listen(ListenConfig{Backlog: 2})
		timeOut := func() {
			setDeadline(t, ln, brief)
			_, err := ln.Accept()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		}
		timeOut() // which leaves a pull under way
		heir, p := inherit(t, ln), spawn()
		for range 4 {
			timeOut()
			client := p.dial(ln, patient)
			require.NotErrorIs(t, FallbackOf(client), wire.RefusedBacklog)
			requireExactStreams(t, client, accept(t, heir))
		}
	})
}

func TestAcceptReturnsWhatWasPulledForIt(t *testing.T) {
	for name, end := range map[string]func(net.Listener){
		"Close":    func(ln net.Listener) { require.NoError(t, ln.Close()) },
		"deadline": func(ln net.Listener) { setDeadline(t, ln, -time.Second) },
	} {
		p := newProcess(t, HostConfig{SHM: newSHM(t)})
		p.sharedGrace = time.Hour
		ln := p.adopt(listenPlain(t), ListenConfig{})
		accepted := background(t, ln.Accept)
		client := dialMarked(t, ln, mark{SHM, invited})
		invitation := invite(client)
		readGreeting(t, client) // and it never comes to the door
		end(ln)
		server, err := accepted()
		require.True(t, invitation.withdraw())
		require.NoError(t, err, name)
		requireExactStreams(t, client, closing(t, server, nil))
		_, err = ln.Accept()
		require.Error(t, err)
	}
}

func TestDialStartsAgainWhenASharedPortResetsIt(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}).unhurried() }
	ln := spawn().listen(ListenConfig{})
	leaving, p := inherit(t, ln), spawn()
	dial := func() (net.Conn, error) { return p.Dial("tcp", ln.Addr().String(), patient) }

	dialed := background(t, dial)
	reset(accept(t, leaving).(*net.TCPConn))
	server := accept(t, ln)
	client, err := dialed()
	requireTransport(t, SHM, closing(t, client, err), server)

	dialed = background(t, dial)
	for range maxRedials + 1 {
		reset(accept(t, leaving).(*net.TCPConn))
	}
	if client, err = dialed(); err == nil {
		_, err = io.ReadAll(closing(t, client, nil))
	}
	require.ErrorIs(t, err, syscall.ECONNRESET)
	requireNothingQueued(t, leaving)
}

func TestBarePathsAtASharedPort(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		only := Options{Transports: []Transport{transport}}
		for _, ends := range [][2]Options{{only, {}}, {{}, only}, {only, only}} {
			dial, listen := patient, ListenConfig{Options: ends[1]}
			dial.Options = ends[0]
			holder := spawn().unhurried().listen(listen)
			other := spawn().unhurried().adopt(inherit(t, holder), listen)
			for _, ln := range []net.Listener{holder, other} {
				client, server := spawn().connect(ln, dial)
				assert.IsType(t, new(holdingConn), client)
				assert.IsType(t, new(holdingConn), server)
				requireExactStreams(t, client, server)
			}
		}
	})
}

// Starting a child with the file makes the socket block, until the child listens.
func TestCloseEndsAnAcceptThatWaitedBeforeTheSocketWasMadeToBlock(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	for range 20 {
		ln := p.listen(ListenConfig{})
		accepted := background(t, ln.Accept)
		require.Eventually(t, func() bool {
			stacks := make([]byte, 1<<20)
			for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
				if strings.Contains(stack, "[IO wait]") && strings.Contains(stack, "AcceptTCP") {
					return true
				}
			}
			return false
		}, patience, time.Millisecond)
		file, err := ln.(SocketListener).File()
		require.NoError(t, unix.SetNonblock(int(closing(t, file, err).Fd()), false))
		runtime.Gosched()
		_, err = background(t, func() (net.Conn, error) { return nil, ln.Close() })()
		require.NoError(t, err)
		_, err = accepted()
		require.ErrorIs(t, err, net.ErrClosed)
	}
}

func TestOfferThatWasOpenWhenThePortBecameSharedEnds(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	ln := p.listen(ListenConfig{})
	s, err := p.makeOffer(SHM, addrPortOf(ln.Addr()), offerTo(ln))
	require.NoError(t, err)
	inherit(t, ln)
	requireReset(t, s)
	requireNoNegotiation(t, negotiator(ln))
}
