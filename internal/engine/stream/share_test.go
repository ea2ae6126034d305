package stream_test

import (
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// From crowd connections on, an adapter's quiet shares are wary.
const floorShare, crowd = 4, 17

// flood has the dialers write until the test ends, and the acceptors read.
func (w *world) flood(pairs []pair, size int) (read []atomic.Int64) {
	read = make([]atomic.Int64, len(pairs))
	var calls sync.WaitGroup
	for i, p := range pairs {
		calls.Go(func() {
			for err := error(nil); err == nil; {
				_, err = p.a.Write(content(0, size))
			}
		})
		calls.Go(func() {
			for n, err := int64(0), error(nil); err == nil; read[i].Add(n) {
				n, err = io.CopyN(io.Discard, struct{ io.Reader }{p.b}, int64(size))
			}
		})
	}
	w.t.Cleanup(func() {
		for _, p := range pairs {
			_, _ = p.a.SetDeadline(time.Now()), p.b.SetDeadline(time.Now())
		}
		calls.Wait()
	})
	return read
}

// alternate gives each host so many turns, in which the other is paused. A
// receiver that falls behind is one that its senders see as paused.
func (w *world) alternate(turns int) {
	for range turns {
		for _, n := range []*node{w.client, w.server} {
			n.Resume()
			idle(0)
			n.Pause()
		}
	}
}

func TestIncastIsFairAndFindsAReceiveForEverySend(t *testing.T) {
	const senders, size = 256, 512
	s := setup{fabric: ibvtest.Config{Vectors: 1}, stack: rsock.StackConfig{SegmentSize: size + wire.HeaderSize}}
	simulate(t, s.tight(256<<20), func(t *testing.T, w *world) {
		pairs := w.connectMany(senders)
		w.lockstep()
		// The first have had the device to themselves.
		read := w.flood(pairs[:32], size)
		w.alternate(4)
		rest := w.flood(pairs[32:], size)
		w.alternate(6)
		counts := func() (all []int64) {
			for _, group := range [][]atomic.Int64{read, rest} {
				for i := range group {
					all = append(all, group[i].Load())
				}
			}
			return all
		}
		before := counts()
		w.alternate(10)
		got, total := counts(), int64(0)
		for i := range got {
			got[i] -= before[i]
			total += got[i]
		}
		t.Logf("messages of a sender: %d to %d, %d RNRs", slices.Min(got)/size, slices.Max(got)/size, w.client.Counters().RNRs)
		assert.Zero(t, w.client.Counters().RNRs+w.server.Counters().RNRs)
		assert.Greater(t, total, int64(10*senders*size), "every turn carries data")
		assert.GreaterOrEqual(t, float64(slices.Min(got)*senders)/float64(total), 0.8)
	})
}

// burstSize is how many messages a dialer sends at once to a server that is paused.
func (w *world) burstSize(p pair) int {
	w.t.Helper()
	exchange(w.t, 1, p)
	send(w.t, p.b, content(0, 1)) // returns every credit
	expect(w.t, p.a, content(0, 1))
	idle(0) // a pause does not stop a goroutine that is still polling
	w.lockstep()
	before := p.a.Stats().SegmentsSent
	written := startWrite(p.a, content(0, 100*smallPayload))
	w.client.Resume()
	idle(0)
	size := int(p.a.Stats().SegmentsSent - before)
	w.server.Resume()
	expect(w.t, p.b, content(0, 100*smallPayload))
	require.NoError(w.t, <-written)
	idle(0)
	return size
}

const smallPayload = 1000

var smallSegments = setup{stack: rsock.StackConfig{SegmentSize: smallPayload + wire.HeaderSize}, conn: rsock.Config{KeepAlive: -1}}

func TestShareGrowsOnDemandAndIsTakenBackWhenIdle(t *testing.T) {
	simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
		first := w.connect()
		idle(time.Minute)
		assert.Equal(t, 62, w.burstSize(first), "a lone connection keeps all its credits")
		second := w.connectMany(crowd)[0]
		assert.Equal(t, floorShare, w.burstSize(second))
		assert.Greater(t, w.burstSize(second), floorShare)
		assert.Equal(t, 62, w.burstSize(second))

		idle(time.Minute)
		assert.Zero(t, w.measure(1, "idle hour", func() { idle(time.Hour) }))
		assert.Equal(t, []int{floorShare, floorShare}, []int{w.burstSize(first), w.burstSize(second)})
		assert.Zero(t, w.client.Counters().RNRs+w.server.Counters().RNRs)
	})
}

func TestBusyConnectionAmongManyIdleOnesGetsAllItsCredits(t *testing.T) {
	s := smallSegments
	s.fabric.MaxCQEntries = 511 // and so an SRQ of 127
	simulate(t, s.tight(256<<20), func(t *testing.T, w *world) {
		p := w.connectMany(200)[100]
		w.burstSize(p)
		w.burstSize(p)
		assert.InDelta(t, 55, w.burstSize(p), 1, "the first connection is cut to half")
		for range 5 {
			idle(time.Second)
			w.burstSize(p)
		}
		assert.Equal(t, 62, w.burstSize(p), "and then to the floor")
	})
}

func TestPeerThatIgnoresACutHoldsItsShareOnlyForAWhile(t *testing.T) {
	simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
		// An SRQ that backs 64 credits.
		w.tapClient(new(tap)).attr = func(a *ibv.DeviceAttr) { a.MaxSRQDepth = 80 }
		silent, _, err := w.dialRaw(acceptWith(rawHello.Marshal()))
		require.NoError(t, err)
		silent.heard = nil
		p := w.connectMany(crowd)[0]
		p.a, p.b = p.b, p.a
		w.client, w.server = w.server, w.client
		w.burstSize(p)
		assert.Equal(t, floorShare, w.burstSize(p))
		silent.poll()
		assert.Equal(t, []wire.Header{{Type: stream.MsgUpdate, Flags: stream.FlagAsk, Share: 32, Limit: firstWindow}}, silent.heard)
		for range 5 {
			idle(time.Second)
			w.burstSize(p)
		}
		assert.Equal(t, 62, w.burstSize(p))
		silent.poll()
		assert.Len(t, silent.heard, 1, "one question at a time")
	})
}

func TestStoppedPeerTakesAMessageForEveryCreditWhateverTheShare(t *testing.T) {
	simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
		p := w.connectMany(crowd)[1]
		idle(time.Minute)
		w.server.Pause()
		began := time.Now()
		send(t, p.a, content(0, 60*smallPayload))
		assert.Equal(t, 40*time.Millisecond, time.Since(began))
		require.NoError(t, p.a.Close())
		w.server.Resume()
		expect(t, p.b, content(0, 60*smallPayload))
		assert.Equal(t, io.EOF, readError(p.b))
	})
}

// writeToPaused reports how long so many writes take, each as a message of its own.
func (w *world) writeToPaused(p pair, writes, size int) time.Duration {
	w.t.Helper()
	idle(0)
	w.server.Pause()
	began := time.Now()
	for range writes {
		send(w.t, p.a, content(0, size))
		idle(0)
	}
	took := time.Since(began)
	w.server.Resume()
	for range writes {
		expect(w.t, p.b, content(0, size))
	}
	return took
}

func TestShareHoldsUpNoWriteWithoutPressure(t *testing.T) {
	for name, c := range map[string]struct {
		conns, size int
		singlePeer  bool
	}{
		"full messages among few":       {crowd - 1, smallPayload, false},
		"short messages among many":     {200, 30, false},
		"full messages on a peer's own": {200, smallPayload, true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
				w.tapClient(new(tap)).attr = func(a *ibv.DeviceAttr) { a.SinglePeer = c.singlePeer }
				pairs := w.connectMany(c.conns)
				w.client, w.server = w.server, w.client
				for _, p := range pairs[:10] {
					assert.Zero(t, w.writeToPaused(pair{p.b, p.a}, 55, c.size))
					idle(time.Minute)
				}
			})
		})
	}
}

func TestHelloAloneMakesAShareLoose(t *testing.T) {
	simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
		assert.Zero(t, w.writeToPaused(w.connectMany(2)[1], 55, smallPayload))
	})
}

func TestFirstConnectionsAreToldWhenTheyBecomeMany(t *testing.T) {
	simulate(t, smallSegments.tight(256<<20), func(t *testing.T, w *world) {
		p := w.connectMany(crowd)[1]
		assert.Equal(t, 40*time.Millisecond, w.writeToPaused(p, 55, smallPayload))
	})
}

func TestShareIsFirmOnlyWhileManySend(t *testing.T) {
	s := smallSegments
	s.fabric.MaxCQEntries = 511 // and so an SRQ of 127
	simulate(t, s.tight(256<<20), func(t *testing.T, w *world) {
		pairs := w.connectMany(12)
		for range 3 {
			exchange(t, 100*smallPayload, pairs...)
		}
		assert.GreaterOrEqual(t, w.writeToPaused(pairs[5], 40, 30), 200*time.Millisecond)
		idle(time.Minute)
		for _, p := range pairs {
			assert.Zero(t, w.writeToPaused(p, 40, smallPayload))
			idle(time.Minute)
		}
		assert.Zero(t, w.measure(1, "idle hour", func() { idle(time.Hour) }))
	})
}

// The last message of a peer that then stops opens the window, and leaves no share.
func TestWriterThatWaitedForTheWindowGivesUpOnTheShareToo(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		written := startWrite(c, content(0, 2*rawHello.Window))
		r.send(wire.Header{Type: stream.MsgUpdate, Share: 2, Grip: wire.Firm, Limit: firstWindow}, nil)
		idle(time.Second)
		require.Len(t, written, 1)
		require.NoError(t, <-written)
	})
}

func TestSlowPeerThatAnswersIsHeldToItsShare(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		hello := rawHello
		hello.Window = firstWindow
		r, c := w.rawOpen(hello)
		r.send(wire.Header{Type: stream.MsgUpdate, Share: 2, Grip: wire.Firm}, nil)
		written := startWrite(c, content(0, 20*240))
		for range 9 {
			idle(150 * time.Millisecond)
			r.poll()
			require.Len(t, r.heard, 2)
			assert.Equal(t, []wire.Flags{0, stream.FlagMore}, []wire.Flags{r.heard[0].Flags, r.heard[1].Flags})
			r.heard = nil
			r.send(wire.Header{Type: stream.MsgUpdate, Credits: 2, Share: 2, Grip: wire.Firm}, nil)
		}
		require.NoError(t, <-written)
	})
}

func TestOnlyALowerShareEarnsAnAnswerSoAFloodOfQuestionsEnds(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		ask := func(share uint8) bool {
			owed := len(r.heard)
			r.heard = nil
			return r.send(wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagAsk, Credits: uint16(owed), Share: share}, nil)
		}
		for share := uint8(63); share >= 2; share-- {
			require.True(t, ask(share))
			require.Len(t, r.heard, 1)
		}
		for asked := 0; ask(uint8(2 + asked%2)); asked++ {
			require.Less(t, asked, 1000)
		}
		require.ErrorContains(t, readError(c), "flood")
	})
}

func TestWindowsStayEqualUnderFirmShares(t *testing.T) {
	const senders, size = 40, 8 << 10 // a share of 25 messages fits in the first window
	s := setup{fabric: ibvtest.Config{Vectors: 1}, stack: rsock.StackConfig{SegmentSize: size + wire.HeaderSize}}
	simulate(t, s.tight(256<<20), func(t *testing.T, w *world) {
		pairs := w.connectMany(senders)
		w.lockstep()
		w.flood(pairs, size)
		for range 4 {
			w.alternate(8)
			even := 0
			for _, p := range pairs {
				if p.b.Stats().RecvWindow == firstWindow {
					even++
				}
			}
			// A few may have grown before they were many, or for a reader between two calls.
			require.Greater(t, even, senders/2)
		}
	})
}
