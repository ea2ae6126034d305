package stream_test

import (
	"bytes"
	"fmt"
	"io"
	"reflect"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// These tests run in lockstep: both hosts are paused while the test acts, and
// then each runs alone. So every count is the same on every run. Nothing spins,
// and each turn costs the wakeup that spinning would save.

func (w *world) lockstep() {
	w.client.Pause()
	w.server.Pause()
}

// turns lets each host deal with what it has been sent, until neither sends.
func (w *world) turns() {
	for sent := int64(-1); ; {
		now := w.client.Counters().Sends + w.server.Counters().Sends
		if now == sent {
			return
		}
		sent = now
		for _, n := range []*node{w.server, w.client} {
			n.Resume()
			synctest.Wait()
			n.Pause()
		}
	}
}

// A cost is the work of both hosts together.
type cost struct {
	calls, doorbells, messages, inline, signaled, wakeups, control, data, spilled float64
}

func (w *world) costSoFar(weight float64, sum *cost) {
	for _, n := range []*node{w.client, w.server} {
		verbs, stats := n.Counters(), n.stats()
		sum.calls += weight * float64(verbs.Calls)
		sum.doorbells += weight * float64(verbs.Doorbells)
		sum.messages += weight * float64(verbs.Sends)
		sum.inline += weight * float64(verbs.InlineSends)
		sum.signaled += weight * float64(verbs.SignaledSends)
		sum.wakeups += weight * float64(verbs.Wakeups)
		sum.control += weight * float64(stats.UpdatesAlone)
		sum.data += weight * float64(stats.SegmentsSent)
		sum.spilled += weight * float64(stats.BytesSpilled)
	}
}

// measure returns the cost of work divided by units, a power of two so that
// the figures are exact.
func (w *world) measure(units int, unit string, work func()) (c cost) {
	w.costSoFar(-1/float64(units), &c)
	work()
	w.costSoFar(1/float64(units), &c)
	w.t.Logf("per %s: %.2f verbs calls, %.2f doorbells, %.2f data and %.2f control messages, %.2f signaled, %.2f wakeups, %.0f bytes spilled",
		unit, c.calls, c.doorbells, c.data, c.control, c.signaled, c.wakeups, c.spilled)
	return c
}

func TestRoundTripNeedsOnlyItsTwoMessages(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		const trips = 1024
		p := w.connect()
		w.lockstep()
		c := w.measure(trips, "64 B round trip", func() {
			for i := range 2 * trips {
				send(t, p.a, content(i, 64))
				w.turns()
				expect(t, p.b, content(i, 64))
				p.a, p.b = p.b, p.a
			}
		})
		assert.Equal(t, []float64{2, 2, 2, 0, 0}, []float64{c.messages, c.inline, c.doorbells, c.control, c.spilled})
		assert.LessOrEqual(t, c.signaled, 2.0/16)
		assert.LessOrEqual(t, c.wakeups, 2+c.signaled)
		assert.LessOrEqual(t, c.calls, 8.5)
	})
}

// transfer sends total bytes in writes of size, and lets the reader catch up
// whenever the next write might wait for it.
func (w *world) transfer(p pair, total, size int) {
	buffer := make([]byte, 4<<20)
	for total > 0 {
		stats := p.a.Stats()
		burst := min(total, stats.SendWindow, (stats.SendCredits-2)*payload, 1<<20)
		if size < payload {
			burst = min(burst, 64*size)
		}
		for chunk := range slices.Chunk(content(total, burst), size) {
			send(w.t, p.a, chunk)
		}
		w.turns()
		_, err := io.ReadFull(p.b, buffer[:burst])
		require.NoError(w.t, err)
		require.True(w.t, bytes.Equal(content(total, burst), buffer[:burst]))
		w.turns()
		total -= burst
	}
}

func TestBulkNeedsOneControlMessageIn15(t *testing.T) {
	onBothQueues(t, setup{}.tight(1<<30), func(t *testing.T, w *world) {
		p := w.connect()
		w.lockstep()
		c := w.measure(64, "MiB in 1 MiB writes, from a cold start", func() { w.transfer(p, 64<<20, 1<<20) })
		assert.LessOrEqual(t, 15*c.control, c.data)
		assert.LessOrEqual(t, c.data, 32.0)
		assert.LessOrEqual(t, c.doorbells, 11.0)
		assert.LessOrEqual(t, c.signaled, 10.0)
		assert.LessOrEqual(t, c.wakeups, 2.5)
		assert.LessOrEqual(t, c.calls, 23.0)
		assert.Zero(t, c.spilled)
	})
}

func TestSmallWritesShareMessages(t *testing.T) {
	for _, c := range []struct {
		size         int
		mostMessages float64
	}{{64, 0.3}, {2048, 0.1}} {
		t.Run(fmt.Sprint(c.size, " B"), func(t *testing.T) {
			onBothQueues(t, setup{}, func(t *testing.T, w *world) {
				const writes = 4096
				p := w.connect()
				w.lockstep()
				got := w.measure(writes, "write, in bursts of 64", func() { w.transfer(p, writes*c.size, c.size) })
				assert.LessOrEqual(t, got.messages, c.mostMessages)
				assert.Zero(t, got.spilled)
			})
		})
	}
}

func TestWritesCoalesceOnlyBehindASignaledSend(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p, began := w.connect(), time.Now()
		w.lockstep()
		segments := func() uint64 { return p.a.Stats().SegmentsSent }
		data := content(0, 2002+100*10)
		send(t, p.a, data[:1])
		send(t, p.a, data[1:2])
		send(t, p.a, data[2:2002])
		assert.EqualValues(t, 3, segments(), "nothing signaled was in flight, so each went at once")
		for chunk := range slices.Chunk(data[2002:], 10) {
			send(t, p.a, chunk)
		}
		assert.EqualValues(t, 3, segments())
		w.turns()
		assert.EqualValues(t, 4, segments(), "one message for the hundred")
		expect(t, p.b, data)
		assert.Zero(t, time.Since(began), "no timer")
	})
}

func TestIdleStackMakesNoCall(t *testing.T) {
	onBothQueues(t, setup{conn: rsock.Config{KeepAlive: -1}}, func(t *testing.T, w *world) {
		pairs := w.connectMany(4)
		exchange(t, 1<<20, pairs...)
		read := startRead(pairs[0].b)
		idle(time.Minute) // the pools shrink
		assert.Zero(t, w.measure(1, "idle hour", func() { idle(time.Hour) }))
		send(t, pairs[0].a, []byte("x"))
		require.NoError(t, <-read)
	})
}

func TestCountersAgreeWithATransfer(t *testing.T) {
	onBothQueues(t, fixedWindow, func(t *testing.T, w *world) {
		const size, reply = 5 * payload, 77
		p := w.connect()
		send(t, p.a, content(0, size))
		expect(t, p.b, content(0, 1000))
		send(t, p.b, content(1, reply))
		idle(0)

		a, b := p.a.Stats(), p.b.Stats()
		totals := func(c rsock.Counters) []uint64 {
			return []uint64{c.BytesSent, c.SegmentsSent, c.BytesReceived, c.SegmentsReceived}
		}
		assert.Equal(t, []uint64{size, 5, reply, 1}, totals(a.Counters))
		assert.Equal(t, []uint64{reply, 1, size, 5}, totals(b.Counters))
		assert.Equal(t, []int{reply, size - 1000}, []int{a.Unread, b.Unread})
		assert.Equal(t, firstWindow-size+1000, a.SendWindow)
		assert.EqualValues(t, 1, b.UpdatesPiggybacked)
		assert.Equal(t, []uint32{a.QP, b.QP}, []uint32{b.PeerQP, a.PeerQP})
		assert.Equal(t, a.Counters, w.client.stats().Counters)
		verbs := w.client.Counters()
		assert.EqualValues(t, size+wire.HeaderSize*verbs.Sends, verbs.Bytes)
		assert.EqualValues(t, 1+a.SegmentsSent+a.UpdatesAlone, verbs.Sends)

		written := startWrite(p.a, content(0, firstWindow))
		assert.Positive(t, p.a.Stats().WindowStalls)
		require.NoError(t, p.a.Close())
		require.Error(t, <-written)
		idle(time.Minute)
		gone := w.client.stats()
		assert.Equal(t, []uint64{firstWindow + 1000, firstWindow + 1000}, []uint64{gone.BytesSent, w.server.stats().BytesReceived})
		assert.Zero(t, gone.Conns+gone.CQs+gone.SendPoolBytes+gone.RecvPoolBytes)
	})
}

func TestCountersLeaveOutThePreamble(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		require.NoError(t, w.server.ln.Close())
		cfg, preamble := stack.Config(w.conn), stream.Preamble{Sent: 17, Received: 17}
		ln, err := w.server.engine().Listen(w.server.addr, stack.ListenConfig{Config: cfg, Preamble: preamble})
		require.NoError(t, err)
		dialed, err := w.client.engine().Dial(t.Context(), w.server.addr, stack.DialConfig{Config: cfg, Preamble: preamble})
		require.NoError(t, err)
		accepted, err := ln.Accept()
		require.NoError(t, err)
		p := pair{(*rsock.Conn)(dialed.HandOver()), (*rsock.Conn)(accepted.HandOver())}
		for _, size := range []int{1, 10, 10, 5} {
			send(t, p.a, content(0, size))
		}
		idle(0)
		a, b := p.a.Stats(), p.b.Stats()
		assert.Equal(t, []uint64{9, 2, 9, 2}, []uint64{a.BytesSent, a.SegmentsSent, b.BytesReceived, b.SegmentsReceived})
	})
}

func TestStreamFitsItsSizeClass(t *testing.T) {
	const sizeClass, mallocHeader = 2048, 8 // the next class costs every connection 256 bytes more
	assert.LessOrEqual(t, int(reflect.TypeFor[stream.Stream]().Size()), sizeClass-mallocHeader)
}
