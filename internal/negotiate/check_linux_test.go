package negotiate

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A tappedLink counts the bytes that follow headers, and can damage them.
type tappedLink struct {
	link
	payload atomic.Int64
	damages atomic.Pointer[func(ibvtest.Message) bool]
}

func newTappedLink(t *testing.T, retry time.Duration) *tappedLink {
	l := new(tappedLink)
	c := newCluster(t, ibvtest.Config{RetryTimeout: retry, Tap: func(m ibvtest.Message) {
		l.payload.Add(int64(max(len(m.Data)-wire.HeaderSize, 0)))
		if damages := l.damages.Load(); damages != nil && len(m.Data) > wire.HeaderSize && (*damages)(m) {
			m.Data[len(m.Data)-1] ^= 0x40
		}
	}})
	l.link = newLink(c.node(1), c.node(1))
	return l
}

// requireFaultFoundOnce ends the fault with repair.
func (l *tappedLink) requireFaultFoundOnce(t *testing.T, repair func()) {
	echoes := []echo{l.dial()}
	spent := l.payload.Load()
	for range 3 {
		echoes = append(echoes, l.dial())
	}
	assert.Equal(t, spent, l.payload.Load(), "the pair was checked again")
	for _, e := range echoes {
		requireReason(t, e.client, ReasonFaulty)
		requireTransport(t, TCP, e.server)
	}

	// Traffic has the pair tried again, which must come to no harm.
	e, found := echoes[0], FallbackOf(echoes[0].client)
	e.until(func() bool { return FallbackOf(e.client) != found })
	requireReason(t, e.client, ReasonFaulty)

	repair()
	for _, e := range echoes {
		e.awaitCarrier(RDMA)
		e.finish()
	}
	requireTransport(t, RDMA, l.dial().client)
}

func TestCheckFindsAFaultyPath(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for _, end := range eitherEnd {
		run("large packets at the "+end, func(t *testing.T) {
			l := newTappedLink(t, 500*time.Millisecond)
			n := l.ends()[end]
			n.adapter.LimitPackets(n.addrs[0], 1024)
			l.requireFaultFoundOnce(t, func() { n.adapter.LimitPackets(n.addrs[0], 0) })
		})
		for _, inline := range []bool{true, false} {
			run(fmt.Sprint("sends of the ", end, ", inline ", inline), func(t *testing.T) {
				l := newTappedLink(t, 0)
				sender := l.ends()[end].addrs[0]
				l.damages.Store(new(func(m ibvtest.Message) bool { return m.From.Addr() == sender && m.Inline == inline }))
				l.requireFaultFoundOnce(t, func() { l.damages.Store(nil) })
			})
		}
	}
}

func TestSoundPairIsCheckedOnce(t *testing.T) {
	l := newTappedLink(t, 0)
	for range 5 {
		requireTransport(t, RDMA, l.client.dial(l.ln, l.cfg))
	}
	require.EqualValues(t, 2*checkSize+1+5*(requestSize+macSize), l.payload.Load())
}

// A path that falls silent brings neither the rest of the check nor a disconnect.
func TestUnfinishedCheckDoesNotKeepAConnectionFromAccept(t *testing.T) {
	for _, clientWrites := range []bool{true, false} {
		t.Run(fmt.Sprint("the client writes ", clientWrites), func(t *testing.T) {
			adapter := newAdapter(t)
			server := newProcess(t, HostConfig{RDMA: adapter}).untimed()
			if !clientWrites {
				server.joinGrace = 10 * brief
			}
			ln := server.listen(ListenConfig{})
			h := newProcess(t, HostConfig{RDMA: adapter}).dialByHand(RDMA, ln)
			b := bindingOf(h.stream, RDMA, 0)
			b.terms = termCheck
			require.NoError(t, send(h.stream, append(h.request(b), checkPattern(1)...)...))
			requireNext(t, h.stream, checkPattern(1)...)
			if clientWrites {
				require.NoError(t, send(h.tcp, 7))
			}
			conn := accept(t, ln)
			if requireReason(t, conn, ReasonUnproven); clientWrites {
				requireNext(t, conn, 7)
			}
			requireExactStreams(t, h.tcp, conn)
		})
	}
}
