package negotiate

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A habitClock dials one address at times that the test chooses. They lie ahead, so
// that no pause of the test ends a run.
type habitClock struct {
	*habits
	dst    netip.AddrPort
	now    time.Time
	closed *net.TCPConn
}

func newHabitClock(t *testing.T, h *habits, dst netip.AddrPort) *habitClock {
	closed := dialPlain(t, listenPlain(t)).(*net.TCPConn)
	require.NoError(t, closed.Close())
	return &habitClock{h, dst, time.Now().Add(time.Hour), closed}
}

func (c *habitClock) dial(after time.Duration, tcp *net.TCPConn) (hurried bool) {
	c.now = c.now.Add(after)
	_, _, hurried = c.recall(c.dst, c.now)
	c.noteDial(c.dst, tcp, c.now)
	return hurried
}

// dialBriefly returns how many of n dials made no offer.
func (c *habitClock) dialBriefly(n int, gap time.Duration) (hurried int) {
	for range n {
		if c.dial(gap, c.closed) {
			hurried++
		}
	}
	return hurried
}

func TestBriefConnectionsStopOffers(t *testing.T) {
	hurried := func(t *testing.T) *habitClock {
		c := newHabitClock(t, new(habits), netip.MustParseAddrPort("192.0.2.1:80"))
		require.Zero(t, c.dialBriefly(briefRun, time.Millisecond))
		require.Equal(t, 10, c.dialBriefly(10, time.Millisecond))
		return c
	}
	t.Run("but for a sample", func(t *testing.T) {
		assert.Equal(t, 5*(briefRun-1), hurried(t).dialBriefly(5*briefRun, time.Millisecond))
	})
	t.Run("at most every briefLife", func(t *testing.T) {
		c := hurried(t)
		c.dialBriefly(briefRun-10+1, time.Millisecond)
		assert.Equal(t, 4*briefRun-1, c.dialBriefly(4*briefRun, briefLife/(3*briefRun)))
	})
	t.Run("until one lasts", func(t *testing.T) {
		c, lasting := hurried(t), dialPlain(t, listenPlain(t)).(*net.TCPConn)
		c.dial(0, lasting)
		assert.Equal(t, 100, c.dialBriefly(100, briefLife/100))
		assert.Zero(t, c.dialBriefly(briefRun, time.Millisecond))
	})
	t.Run("until a pause", func(t *testing.T) {
		c := hurried(t)
		assert.True(t, c.dial(briefLife, c.closed))
		assert.False(t, c.dial(briefLife+1, c.closed))
	})
	t.Run("until they slow down", func(t *testing.T) {
		c := hurried(t)
		c.dialBriefly(100, 10*time.Millisecond)
		assert.Zero(t, c.dialBriefly(5*briefRun, 10*time.Millisecond))
	})
	t.Run("to that address only", func(t *testing.T) {
		c := hurried(t)
		c.dst = netip.MustParseAddrPort("192.0.2.1:81")
		assert.False(t, c.dial(0, c.closed))
	})
}

// hurry gives p a run of brief connections.
func (p process) hurry(address string) *habitClock {
	c := newHabitClock(p.t, &p.habits, netip.MustParseAddrPort(address))
	require.Positive(p.t, c.dialBriefly(briefRun+2, time.Millisecond))
	return c
}

func TestHurriedDial(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		t.Run("is plain TCP", func(t *testing.T) {
			p, ln := spawn(), spawn().listen(ListenConfig{})
			p.hurry(ln.Addr().String())
			client, server := p.connect(ln, patient)
			require.IsType(t, (*net.TCPConn)(nil), client)
			requireReason(t, client, ReasonBrief)
			requireReason(t, server, ReasonUnannounced)
			requireExactStreams(t, client, server)
		})
		t.Run("runs Control", func(t *testing.T) {
			p, ln, cfg, ran := spawn(), spawn().listen(ListenConfig{}), patient, false
			cfg.Net.Control = func(string, string, syscall.RawConn) error { ran = true; return nil }
			p.hurry(ln.Addr().String())
			requireReason(t, p.dial(ln, cfg), ReasonBrief)
			assert.True(t, ran)
		})
		t.Run("offers if it forbids TCP", func(t *testing.T) {
			p, ln, only := spawn(), spawn().listen(ListenConfig{}), patient
			only.Transports = []Transport{transport}
			p.hurry(ln.Addr().String())
			requireTransport(t, transport, p.dial(ln, only))
		})
		t.Run("that is refused ends the habit", func(t *testing.T) {
			p, address := spawn(), closedPort(t)
			p.hurry(address)
			_, err := p.Dial("tcp", address, patient)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			ln, err := spawn().Listen("tcp", address, ListenConfig{})
			requireTransport(t, transport, p.dial(closing(t, ln, err), patient))
		})
	})
}

func TestListenerThatForbidsTCPIsNeverHurried(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		only := ListenConfig{Options: Options{Transports: []Transport{transport}}, Backlog: 1}
		counted := func(p process, ln net.Listener) (n int) {
			p.habits.update(addrPortOf(ln.Addr()), func(k *habit) { n = len(k.open) + k.run })
			return n
		}
		t.Run("by its paths, or by its refusals", func(t *testing.T) {
			p, ln := spawn(), spawn().listen(only)
			requireTransport(t, transport, p.dial(ln, patient))
			require.Zero(t, counted(p, ln))
			requireReason(t, p.dial(ln, patient), ReasonRefused)
			require.Zero(t, counted(p, ln))
		})
		t.Run("for long by the listener before it", func(t *testing.T) {
			p, ln := spawn(), spawn().listen(only)
			c := p.hurry(ln.Addr().String())
			p.habits.update(c.dst, func(k *habit) { k.run, k.sampled = briefRun, time.Time{} })
			requireTransport(t, transport, p.dial(ln, patient))
			assert.False(t, c.dial(0, c.closed))
		})
	})
}
