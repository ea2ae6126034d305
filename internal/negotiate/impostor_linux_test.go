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
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// A script is a server played by hand, at the point where it has both
// connections of a dial that is still running.
type script struct {
	ln     net.Listener
	stream *rsock.Conn
	tcp    net.Conn
	offer
	dialed func() (net.Conn, error)
}

// startScript gives the dial's last wait, and only that, the time limit given.
func startScript(ctx context.Context, t *testing.T, transport Transport, spawn func() process, limit time.Duration) script {
	plain, fast := spawn().squat(transport)
	d := &dialer{DialConfig: patient, placement: placement{host: spawn().Host}, network: network{name: "tcp"}}
	reached, err := d.startAttempt(ctx, plain.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	d.NegotiationTimeout = limit

	s := script{ln: plain, stream: accept(t, fast).(*rsock.Conn), tcp: accept(t, plain)}
	require.NoError(t, s.stream.SetDeadline(time.Now().Add(patience)))
	s.offer, err = decodeOffer(engineOf(s.stream).Tag())
	require.NoError(t, err)
	s.dialed = background(t, func() (net.Conn, error) { return reached.finish(ctx) })
	return s
}

func (s script) client(t *testing.T) net.Conn {
	conn, err := s.dialed()
	return closing(t, conn, err)
}

func (s script) askLeave(t *testing.T) {
	require.NoError(t, send(s.stream, msgMatched))
	require.NoError(t, expect(s.stream, msgProve))
}

func (s script) proof(transport Transport) []byte {
	return append(proofPrefix(s.marker, transport, s.stream.RemoteAddr(), s.stream.LocalAddr()), make([]byte, nonceSize)...)
}

func (s script) requireStreamGotNothing(t *testing.T) {
	got, err := io.ReadAll(s.stream)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.Empty(t, got)
}

// startLateScript returns a dial that asked for the proof and gave up on it.
func startLateScript(t *testing.T, transport Transport, spawn func() process) (script, net.Conn) {
	for limit := brief; ; limit *= 2 {
		require.Less(t, limit, patience)
		s := startScript(t.Context(), t, transport, spawn, limit)
		_ = send(s.stream, msgMatched) // on a busy machine the dialer may be gone already
		if client, late := s.client(t).(*lateProofConn); late {
			requireReason(t, client, ReasonUnproven)
			return s, client
		}
	}
}

func TestImpostorNeverGetsTheStream(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		t.Run("it stays silent", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, brief)
			client := s.client(t)
			require.IsType(t, (*net.TCPConn)(nil), client)
			requireReason(t, client, ReasonUnproven)
			requireExactStreams(t, client, s.tcp)
			s.requireStreamGotNothing(t)
			requireNothingQueued(t, s.ln)
		})
		t.Run("it talks nonsense", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			require.NoError(t, send(s.stream, msgProve))
			requireExactStreams(t, s.client(t), s.tcp)
			s.requireStreamGotNothing(t)
		})
		t.Run("it hangs up after matching", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, brief)
			_ = send(s.stream, msgMatched)
			reset(s.stream)
			requireExactStreams(t, s.client(t), s.tcp)
		})
		t.Run("it plays along and the server speaks first", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			s.askLeave(t)
			greeting := string(s.marker[:markerSize-1]) + string([]byte{^s.marker[markerSize-1]})
			sayAndCloseWrite(t, s.tcp, greeting)
			client := s.client(t)
			require.IsType(t, (*net.TCPConn)(nil), client)
			requireStream(t, client, greeting)
			s.requireStreamGotNothing(t)
		})
		t.Run("it plays along and the server waits", func(t *testing.T) {
			s, client := startLateScript(t, transport, spawn)
			requireExactStreams(t, client, s.tcp)
		})
		t.Run("it relays the offer to the real listener", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			s.askLeave(t)
			relay := net.TCPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.9:1"))
			proof := append(proofPrefix(s.marker, transport, relay, s.stream.LocalAddr()), make([]byte, nonceSize)...)
			require.NoError(t, send(s.tcp, proof...))
			client := s.client(t)
			assert.ErrorContains(t, FallbackOf(client), "another stream")
			requireExactStreams(t, client, s.tcp)
			s.requireStreamGotNothing(t)
		})
		t.Run("the caller cancels", func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			s := startScript(ctx, t, transport, spawn, patience)
			s.askLeave(t)
			cancel()
			conn, err := s.dialed()
			require.ErrorIs(t, err, context.Canceled)
			require.Nil(t, conn)
			requireReset(t, s.tcp)
		})
		t.Run("the server resets", func(t *testing.T) {
			s := startScript(t.Context(), t, transport, spawn, patience)
			s.askLeave(t)
			reset(s.tcp.(*net.TCPConn))
			_, err := s.dialed()
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	})
}

func TestLateProofNeverReachesTheApplication(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) }
	t.Run("Read", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.proof(SHM)...))
		requireExactStreams(t, client, s.tcp)
	})
	t.Run("WriteTo", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		sayAndCloseWrite(t, s.tcp, string(s.proof(SHM))+"data")
		var got bytes.Buffer
		_, err := client.(io.WriterTo).WriteTo(&got)
		require.NoError(t, err)
		assert.Equal(t, "data", got.String())
	})
	t.Run("a deadline in the middle of it", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		proof := s.proof(SHM)
		require.NoError(t, send(s.tcp, proof[:20]...))
		require.NoError(t, client.SetReadDeadline(time.Now().Add(brief)))
		_, err := client.Read(make([]byte, 100))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // callers assert the type
		require.NoError(t, send(s.tcp, proof[20:]...))
		requireExactStreams(t, client, s.tcp)
	})
	t.Run("Close does not reset", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.proof(SHM)...))
		_, err := peek(client.(*lateProofConn).proof.tcp, make([]byte, 1))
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
		require.NoError(t, send(s.tcp, s.proof(SHM)...))
		read, err := io.Copy(io.Discard, s.tcp)
		require.NoError(t, err)
		require.EqualValues(t, written, read)
	})
	t.Run("data that starts like it is kept", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		require.NoError(t, send(s.tcp, s.marker[0]))
		require.NoError(t, client.SetReadDeadline(time.Now().Add(patience)))
		require.NoError(t, expect(client, s.marker[0]))
	})
}

func TestListenerFollowsTheDialersChoice(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		start := func(t *testing.T) (net.Listener, *rsock.Conn, net.Conn) {
			ln := spawn().listen(ListenConfig{})
			from := newSource(t, ln)
			stream, err := spawn().makeOffer(transport, addrPortOf(ln.Addr()), from.offer)
			require.NoError(t, err)
			tcp := from.dial()
			require.NoError(t, expect(stream, msgMatched))
			return ln, stream, tcp
		}
		readProof := func(t *testing.T, stream, tcp net.Conn) (nonce []byte) {
			require.NoError(t, send(stream, msgProve))
			proof := make([]byte, proofSize)
			_, err := io.ReadFull(tcp, proof)
			require.NoError(t, err)
			return proof[proofSize-nonceSize:]
		}
		t.Run("it gives up before the proof", func(t *testing.T) {
			ln, stream, tcp := start(t)
			reset(stream)
			server := accept(t, ln)
			requireReason(t, server, ReasonUnproven)
			requireExactStreams(t, tcp, server)
		})
		t.Run("it has gone on over TCP", func(t *testing.T) {
			ln, stream, tcp := start(t)
			sayAndCloseWrite(t, tcp, "request")
			require.Eventually(t, func() (acknowledged bool) {
				control(tcp.(*net.TCPConn), func(fd int) {
					unsent, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
					acknowledged = err == nil && unsent == 0
				})
				return acknowledged
			}, patience, time.Millisecond)
			require.NoError(t, send(stream, msgProve))
			server := accept(t, ln)
			requireStream(t, server, "request")
			sayAndCloseWrite(t, server, "response")
			requireStream(t, tcp, "response")
		})
		t.Run("it gives up after the proof", func(t *testing.T) {
			ln, stream, tcp := start(t)
			readProof(t, stream, tcp)
			reset(stream)
			requireExactStreams(t, tcp, accept(t, ln))
		})
		t.Run("it does not know the nonce", func(t *testing.T) {
			ln, stream, tcp := start(t)
			nonce := readProof(t, stream, tcp)
			nonce[0]++
			require.NoError(t, send(stream, nonce...))
			requireReason(t, accept(t, ln), ReasonUnproven)
			requireReset(t, stream)
		})
		t.Run("it stalls, and delays nobody", func(t *testing.T) {
			ln, stream, tcp := start(t)
			nonce := readProof(t, stream, tcp)
			requireExactStreams(t, spawn().dial(ln, patient), accept(t, ln))
			requireNothingQueued(t, ln)

			require.NoError(t, send(stream, nonce...))
			requireExactStreams(t, stream, accept(t, ln))
			requireReset(t, tcp) // and so no TIME_WAIT
		})
		t.Run("the listener closes", func(t *testing.T) {
			ln, stream, tcp := start(t)
			readProof(t, stream, tcp)
			require.NoError(t, ln.Close())
			requireReset(t, stream)
			requireReset(t, tcp)
		})
	})
}

// Whatever step the dialer's patience ends in, the ends agree.
func TestEndsAgreeAtEveryTimeout(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		for limit := 20 * time.Microsecond; limit < 20*time.Millisecond; limit += limit / 8 {
			clear(p.failures.table)
			client, server := p.dial(ln, DialConfig{NegotiationTimeout: limit}), accept(t, ln)
			requireTransport(t, TransportOf(client), server)
			requireExactStreams(t, client, server)
			require.NoError(t, client.Close())
			require.NoError(t, server.Close())
		}
		requireNothingQueued(t, ln)
	})
}

func TestProxyBetweenTheEnds(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		// The offer names one source, and the listener sees the proxy's.
		ln := spawn().listen(ListenConfig{})
		stream, err := spawn().makeOffer(transport, addrPortOf(ln.Addr()), newSource(t, ln).offer)
		require.NoError(t, err)
		proxy, server := dialPlain(t, ln), accept(t, ln)
		requireReason(t, server, ReasonUnannounced)
		requireExactStreams(t, proxy, server)

		// With no TCP connection, as behind a packet filter, the stream leads nowhere.
		require.NoError(t, send(stream, msgProve))
		requireReset(t, stream)
		requireNothingQueued(t, ln)
	})
}

func TestOfferForAnotherHostIsRefused(t *testing.T) {
	c := newMappedCluster(t)
	ln := c.server.listen(c.listen)
	victim := newSource(t, ln)
	_, err := c.stranger.makeOffer(RDMA, netip.AddrPortFrom(serverFabricAddr, addrPortOf(ln.Addr()).Port()), victim.offer)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	requireExactStreams(t, victim.dial(), accept(t, ln))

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

		future := newSource(t, negotiating).encode()
		future[1]++
		_, err = client.stack(transport).Dial(client.ctx, addrPortOf(negotiating.Addr()), stack.DialConfig{Tag: future[:20]})
		require.ErrorIs(t, err, wire.RefusedOfferVersion)

		direct, err := server.Listen(transport.String(), anyLoopbackPort, ListenConfig{})
		closing(t, direct, err)
		_, err = client.makeOffer(transport, addrPortOf(direct.Addr()), newSource(t, direct).offer)
		require.ErrorIs(t, err, wire.RefusedOffer)
	})
}
