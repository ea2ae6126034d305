package negotiate

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A script is a server played by hand, at the point where it has both
// connections of a dial that is still running.
type script struct {
	ln        net.Listener
	transport Transport
	stream    *stream.Stream
	tcp       net.Conn
	greeting
	dialed func() (net.Conn, error)
}

// startScript gives the dial's waits after its offer, and only those, the time limit given.
func startScript(ctx context.Context, t *testing.T, transport Transport, spawn func() process, limit time.Duration) script {
	plain, fast := spawn().squat(transport)
	d := &dialer{DialConfig: patient, placement: placement{host: spawn().Host}, network: network{name: "tcp"}}
	reached, err := d.startAttempt(ctx, plain.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	d.NegotiationTimeout = limit

	s := script{ln: plain, transport: transport, tcp: accept(t, plain), greeting: greeting{secret: newSecret()}}
	s.stream, err = fast.Accept()
	require.NoError(t, err)
	t.Cleanup(s.stream.Reset)
	require.NoError(t, s.stream.SetDeadline(time.Now().Add(patience)))
	s.dialed = background(t, func() (net.Conn, error) { return reached.finish(ctx) })
	return s
}

func (s script) client(t *testing.T) net.Conn {
	conn, err := s.dialed()
	return closing(t, conn, err)
}

// greet plays the listener up to its proof.
func (s script) greet(t *testing.T) joinRequest {
	require.NoError(t, send(s.tcp, s.encode()...))
	r, err := readRequest(s.stream, s.transport, 0)
	require.NoError(t, err)
	require.NoError(t, r.check(s.stream))
	return r
}

// startLateScript returns a dial that has given up on its greeting.
func startLateScript(t *testing.T, transport Transport, spawn func() process) (script, *lateGreetingConn) {
	s := startScript(t.Context(), t, transport, spawn, brief)
	client := s.client(t)
	requireReason(t, client, ReasonUnproven)
	require.IsType(t, (*lateGreetingConn)(nil), client)
	return s, client.(*lateGreetingConn)
}

func TestImpostorNeverGetsTheStream(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		t.Run("it stays silent", func(t *testing.T) {
			s, client := startLateScript(t, transport, spawn)
			requireExactStreams(t, client, s.tcp)
			requireReset(t, s.stream)
			requireNothingQueued(t, s.ln)
		})
		t.Run("it talks nonsense", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, brief)
			_ = send(s.stream, s.encode()...) // on a busy machine the dialer may be gone already
			requireExactStreams(t, s.client(t), s.tcp)
			requireReset(t, s.stream)
		})
		t.Run("it hangs up", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, time.Hour)
			s.stream.Reset()
			client := s.client(t)
			require.ErrorIs(t, FallbackOf(client), errWithdrawn)
			requireExactStreams(t, client, s.tcp)
		})
		t.Run("the plain server speaks first", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			banner := greetingMagic[:len(greetingMagic)-1] + "?"
			sayAndCloseWrite(t, s.tcp, banner)
			client := s.client(t)
			require.IsType(t, (*net.TCPConn)(nil), client)
			requireStream(t, client, banner)
			requireReset(t, s.stream)
		})
		for name, proof := range map[string]func(script, joinRequest) []byte{
			"it lacks the secret":    func(_ script, r joinRequest) []byte { return new(secret).prove(listenerRole, r.binding) },
			"it echoes the dialer's": func(_ script, r joinRequest) []byte { return r.raw[1+idSize:] },
			"it relays the proof of another stream": func(s script, r joinRequest) []byte {
				r.dialer = netip.MustParseAddrPort("127.0.0.9:1")
				return s.prove(listenerRole, r.binding)
			},
		} {
			t.Run(name, func(t *testing.T) {
				s := startScript(t.Context(), t, transport, spawn, patience)
				require.NoError(t, send(s.stream, proof(s, s.greet(t))...))
				client := s.client(t)
				requireReason(t, client, ReasonUnproven)
				assert.ErrorIs(t, FallbackOf(client), errWrongProof)
				requireExactStreams(t, client, s.tcp)
				requireReset(t, s.stream)
			})
		}
		t.Run("the caller cancels", func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			s := startScript(ctx, t, transport, spawn, patience)
			s.greet(t)
			cancel()
			conn, err := s.dialed()
			require.ErrorIs(t, err, context.Canceled)
			require.Nil(t, conn)
			requireReset(t, s.tcp)
		})
		t.Run("the server resets", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			reset(s.tcp.(*net.TCPConn))
			_, err := s.dialed()
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	})
}

func TestLateGreetingNeverReachesTheApplication(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) }
	t.Run("Read", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.encode()...))
		requireExactStreams(t, client, s.tcp)
	})
	t.Run("WriteTo", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		sayAndCloseWrite(t, s.tcp, string(s.encode())+"data")
		var got bytes.Buffer
		_, err := client.WriteTo(&got)
		require.NoError(t, err)
		assert.Equal(t, "data", got.String())
	})
	t.Run("a deadline in the middle of it", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.encode()[:20]...))
		require.NoError(t, client.SetReadDeadline(time.Now().Add(brief)))
		_, err := client.Read(make([]byte, 100))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // callers assert the type
		require.NoError(t, send(s.tcp, s.encode()[20:]...))
		requireExactStreams(t, client, s.tcp)
	})
	t.Run("Close does not reset", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.encode()...))
		_, err := peek(client.greeting.tcp, make([]byte, 1))
		require.NoError(t, err)
		require.NoError(t, send(client, 'x'))
		require.NoError(t, client.Close())
		requireStream(t, s.tcp, "x")
	})
	t.Run("one that comes after Close costs no bytes", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(brief)))
		written, err := client.Write(make([]byte, 64<<20))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, client.Close())
		require.NoError(t, send(s.tcp, s.encode()...))
		read, err := io.Copy(io.Discard, s.tcp)
		require.NoError(t, err)
		require.EqualValues(t, written, read)
	})
	t.Run("data that starts like it is kept", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, greetingMagic[0]))
		require.NoError(t, client.SetReadDeadline(time.Now().Add(patience)))
		requireNext(t, client, greetingMagic[0])
	})
}

func TestListenerFollowsTheDialersChoice(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		start := func() (net.Listener, handDial) {
			ln := spawn().untimed().listen(ListenConfig{})
			return ln, spawn().dialByHand(transport, ln)
		}
		t.Run("it gives up", func(t *testing.T) {
			ln, h := start()
			h.stream.Reset()
			server := accept(t, ln)
			requireReason(t, server, ReasonUnproven)
			requireExactStreams(t, h.tcp, server)
		})
		t.Run("it goes on over TCP", func(t *testing.T) {
			ln, h := start()
			require.NoError(t, send(h.tcp, 'x'))
			server := accept(t, ln)
			require.ErrorIs(t, FallbackOf(server), errWentOn)
			requireNext(t, server, 'x')
			requireExactStreams(t, h.tcp, server)
		})
		t.Run("it has gone on before the greeting", func(t *testing.T) {
			ln, h := start()
			require.NoError(t, h.join())
			accept(t, ln)
			requireNoNegotiation(t, negotiator(ln))
			tcp := dialMarked(t, ln, mark{transport: transport})
			sayAndCloseWrite(t, tcp, "request")
			require.Eventually(t, func() (acknowledged bool) {
				control(tcp, func(fd int) {
					unsent, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
					acknowledged = err == nil && unsent == 0
				})
				return acknowledged
			}, patience, time.Millisecond)
			server := accept(t, ln)
			requireStream(t, server, "request")
			sayAndCloseWrite(t, server, "response")
			require.NoError(t, (&greetingReader{tcp: tcp}).settle())
			requireStream(t, tcp, "response")
		})
		t.Run("it gives up after the proof", func(t *testing.T) {
			ln, h := start()
			require.NoError(t, h.join())
			h.stream.Reset()
			requireExactStreams(t, h.tcp, accept(t, ln))
		})
		t.Run("it does not know the key", func(t *testing.T) {
			ln, h := start()
			h.key[0]++
			require.ErrorIs(t, h.join(), syscall.ECONNRESET)
			requireReason(t, accept(t, ln), ReasonUnproven)
		})
		t.Run("it stalls, and delays nobody", func(t *testing.T) {
			ln, h := start()
			requireExactStreams(t, spawn().dial(ln, patient), accept(t, ln))
			requireNothingQueued(t, ln)

			require.NoError(t, h.join())
			server := accept(t, ln)
			requireTransport(t, transport, server)
			requireExactStreams(t, h.tcp, server)
		})
		t.Run("the listener closes", func(t *testing.T) {
			ln, h := start()
			require.NoError(t, ln.Close())
			requireReset(t, h.stream)
			requireReset(t, h.tcp)
		})
	})
}

// Whatever step the dialer's patience ends in, the streams are exact.
func TestEndsAgreeAtEveryTimeout(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		for limit := 20 * time.Microsecond; limit < 20*time.Millisecond; limit += limit / 8 {
			clear(p.failures.table)
			client, server := p.dial(ln, DialConfig{NegotiationTimeout: limit}), accept(t, ln)
			if TransportOf(client) != TCP {
				require.Eventually(t, func() bool { return TransportOf(server) != TCP }, patience, time.Millisecond)
			}
			requireExactStreams(t, client, server)
			require.NoError(t, client.Close())
			require.NoError(t, server.Close())
		}
		requireNothingQueued(t, ln)
	})
}

func TestProxyBetweenTheEnds(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		// The proxy's own connection has no mark.
		ln := spawn().listen(ListenConfig{})
		stream, err := spawn().makeOffer(transport, addrPortOf(ln.Addr()), offerTo(ln))
		require.NoError(t, err)
		proxy, server := dialPlain(t, ln), accept(t, ln)
		requireReason(t, server, ReasonUnannounced)
		requireExactStreams(t, proxy, server)

		// With no TCP connection, as behind a packet filter, the stream leads nowhere.
		require.NoError(t, send(stream, make([]byte, requestSize)...))
		requireReset(t, stream)
		requireNothingQueued(t, ln)
	})
}

func TestOfferForAnotherHostIsRefused(t *testing.T) {
	c := newMappedCluster(t)
	ln := c.server.listen(c.listen)
	_, err := c.stranger.makeOffer(RDMA, netip.AddrPortFrom(serverFabricAddr, addrPortOf(ln.Addr()).Port()), offerTo(ln))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	requireExactStreams(t, dialPlain(t, ln), accept(t, ln))

	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	ln = p.listen(ListenConfig{})
	for _, elsewhere := range []string{"203.0.113.77:1", "[2001:db8::77]:1", "[fe80::77:77]:1"} {
		dst := addrPortOf(ln.Addr())
		_, err = p.makeOffer(SHM, dst, offer{flow: flowOf(netip.MustParseAddrPort(elsewhere), dst)})
		require.ErrorIs(t, err, wire.RefusedOfferSource, elsewhere)
	}
}

func TestOffersAndDirectDialsDoNotMix(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, server := spawn(), spawn()
		negotiating := server.listen(ListenConfig{})
		_, err := client.Dial(transport.String(), negotiating.Addr().String(), patient)
		require.ErrorIs(t, err, syscall.ECONNREFUSED, "it would get past the packet filter")
		require.ErrorIs(t, err, wire.RefusedNoOffer)

		_, err = client.dialTagged(transport, addrPortOf(negotiating.Addr()), offerTo(negotiating).encode()[:20])
		require.ErrorIs(t, err, wire.RefusedHandshake)

		direct, err := server.Listen(transport.String(), anyLoopbackPort, ListenConfig{})
		closing(t, direct, err)
		_, err = client.makeOffer(transport, addrPortOf(direct.Addr()), offerTo(direct))
		require.ErrorIs(t, err, wire.RefusedOffer)
	})
}

// A listener that closes resets both, and a dial that forbids TCP reports whichever it sees first.
func TestOfferThatIsGivenUpCountsAsAReset(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		tcp := listenPlain(t)
		offers, err := spawn().stack(transport).Listen(addrPortOf(tcp.Addr()), stack.ListenConfig{
			Screen: func(stack.Request) (func(), error) { return nil, nil },
		})
		closing(t, offers, err)
		dialed := background(t, func() (net.Conn, error) { return spawn().dial(tcp, patient), nil })
		accept(t, tcp)
		s, err := offers.Accept()
		require.NoError(t, err)
		s.Reset()
		conn, _ := dialed()
		require.ErrorIs(t, FallbackOf(conn), errWithdrawn)
		require.ErrorIs(t, FallbackOf(conn), syscall.ECONNRESET)
	})
}
