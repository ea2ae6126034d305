package negotiate

import (
	"maps"
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

func TestAnnouncingAPlainClientDoesNothingToIt(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		for _, when := range []string{"before its dial", "before Accept", "after Accept"} {
			t.Run(when, func(t *testing.T) {
				ln, err := spawn().untimed().Listen("tcp", closedPort(t), ListenConfig{})
				closing(t, ln, err)
				l, from, stranger := negotiator(ln), netip.MustParseAddrPort(closedPort(t)), spawn()
				l.mu.Lock()
				l.lateUntil[transport] = time.Now().Add(time.Hour)
				l.mu.Unlock()
				var streams []*stream.Stream
				announce := func(now string) {
					if now != when {
						return
					}
					for _, port := range []uint16{0, from.Port()} {
						tag := offer{flow: flowOf(netip.AddrPortFrom(from.Addr(), port), addrPortOf(ln.Addr()))}.encode()
						s, err := stranger.stack(transport).Dial(t.Context(), addrPortOf(ln.Addr()),
							stack.DialConfig{Tag: tag, Source: netip.AddrPortFrom(from.Addr(), 0), Preamble: dialerPreamble})
						require.NoError(t, err)
						streams = append(streams, s)
					}
				}
				announce("before its dial")
				d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(from), Control: setOption(syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)}
				client, err := d.Dial("tcp", ln.Addr().String())
				closing(t, client, err)
				announce("before Accept")
				server := accept(t, ln)
				announce("after Accept")
				for _, s := range streams {
					require.ErrorIs(t, join(t.Context(), s, transport, new(secret), 0, 0), syscall.ECONNRESET)
					s.Reset()
				}
				require.IsType(t, (*net.TCPConn)(nil), server)
				requireExactStreams(t, client, server)
				requireNoNegotiation(t, l)
			})
		}
	})
}

func TestClientWithALowTTLDoesNotEndOffers(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	ln := p.listen(ListenConfig{})
	_, err := p.makeOffer(SHM, addrPortOf(ln.Addr()), offerTo(ln))
	require.NoError(t, err)
	d := net.Dialer{Control: setOption(syscall.IPPROTO_IP, syscall.IP_TTL, 1)}
	client, err := d.Dial("tcp", ln.Addr().String())
	requireExactStreams(t, closing(t, client, err), accept(t, ln))
	requireTransport(t, SHM, p.dial(ln, patient))
}

// requireRefused sends a request on a stream that it was not made for.
func requireRefused(t *testing.T, s *stream.Stream, request []byte) {
	t.Helper()
	require.NoError(t, send(s, request...))
	requireReset(t, s)
}

func bindingOf(s *stream.Stream, transport Transport, serial uint32) binding {
	return binding{transport, addrPortOf(s.Names().Local), addrPortOf(s.Names().Remote), serial, 0}
}

func TestFalseRequestGetsNothing(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		ln, stranger := spawn().untimed().listen(ListenConfig{}), spawn()
		h := spawn().dialByHand(transport, ln)
		attack := func() {
			for _, request := range []func(own binding) []byte{
				func(own binding) []byte { return (&secret{id: h.id}).request(own) },
				func(own binding) []byte { own.terms = termIPsec; return (&secret{id: h.id}).request(own) },
				func(binding) []byte { return h.request(bindingOf(h.stream, transport, 0)) },
			} {
				s, err := stranger.makeOffer(transport, addrPortOf(ln.Addr()), offerTo(ln))
				require.NoError(t, err)
				requireRefused(t, s, request(bindingOf(s, transport, 0)))
			}
		}
		attack()
		require.NoError(t, h.join())
		server := accept(t, ln)
		attack()
		requireTransport(t, transport, server)
		requireExactStreams(t, h.tcp, server)
		requireNoNegotiation(t, negotiator(ln))
		requireNothingQueued(t, ln)
	})
}

func TestFalseTicketGetsNothing(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, ln, stranger := spawn(), spawn().untimed().listen(ListenConfig{}), spawn()
		e := client.dialEcho(ln, patient)
		e.awaitCarrier(transport)
		l, path := negotiator(ln), client.stack(transport).Streams()
		l.mu.Lock()
		key, door := &slices.Collect(maps.Values(l.members))[0].secret, addrPortOf(l.doors[transport].Addr())
		l.mu.Unlock()
		next := ticket{id: key.id, serial: 1}
		refused := func(name string, tag []byte) {
			_, err := stranger.dialTagged(transport, door, tag)
			require.ErrorIs(t, err, wire.RefusedJoin, name)
		}
		changed := next.encode(key)
		changed[1] = byte(termBusy)
		refused("none", nil)
		refused("an offer", offerTo(ln).encode())
		refused("forged", ticket{id: next.id, serial: math.MaxUint32}.encode(new(secret)))
		refused("changed", changed)
		refused("of another connection", ticket{serial: 1}.encode(key))

		// A ticket that was overheard opens the door once, and no more than the door.
		s, err := stranger.dialTagged(transport, door, next.encode(key))
		require.NoError(t, err)
		refused("replayed", next.encode(key))
		relayed := bindingOf(s, transport, next.serial)
		relayed.dialer = netip.AddrPortFrom(relayed.dialer.Addr(), relayed.dialer.Port()^1)
		requireRefused(t, s, key.request(relayed))

		e.awaitCarrier(transport)
		require.Equal(t, path, client.stack(transport).Streams())
		assert.Zero(t, statsOf(e.client).Moves+statsOf(e.server).Moves)

		// Its owner finds it spent, and goes on to the next.
		client.breakPaths(transport)
		e.awaitCarrier(transport)
		e.finish()
	})
}
