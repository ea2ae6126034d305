package stream_test

import (
	"slices"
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

func TestOnlyTheFirstTrueFailureVouchesForTheSendsBeforeIt(t *testing.T) {
	// The device reports on a short write and on the FIN after it. Success means no report.
	for name, c := range map[string]struct {
		data, fin ibv.Status
		delivered bool
	}{
		"FIN fails":      {ibv.StatusSuccess, ibv.StatusRetryExceeded, true},
		"FIN is flushed": {ibv.StatusSuccess, ibv.StatusFlushed, false},
		"both fail":      {ibv.StatusRetryExceeded, ibv.StatusRetryExceeded, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
				tp := w.tapClient(new(tap))
				p := w.connect()
				w.server.Vanish()
				tp.hold()
				send(t, p.a, content(0, 10))
				require.NoError(t, p.a.CloseWrite())
				idle(time.Second)
				failed := tp.take()[:2]
				failed[0].Status, failed[1].Status = c.data, c.fin
				tp.deliver(slices.DeleteFunc(failed, func(wc ibv.Completion) bool { return wc.Status == ibv.StatusSuccess })...)
				err := p.a.Close()
				assert.Equal(t, c.delivered, err == nil, err)
			})
		})
	}
}

func TestCloseWaitsForAsLongAsDataKeepsArriving(t *testing.T) {
	simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
		tp := w.tapClient(new(tap))
		p := w.connect()
		tp.hold()
		for range 5 {
			send(t, p.a, content(0, payload))
		}
		closed := start(p.a.Close)
		completions := tp.take()
		require.GreaterOrEqual(t, len(completions), 6)
		for _, wc := range completions {
			idle(900 * time.Millisecond)
			tp.deliver(wc)
		}
		require.NoError(t, <-closed)
	})
}

func TestCloseOnIWARPHearsThePeersLastWordAfterTheDisconnect(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		tp := &tap{disconnect: func() { time.Sleep(time.Millisecond) }}
		w.tapClient(tp)
		r, c, err := w.dialRaw(acceptWith(rawHello.Marshal()))
		require.NoError(t, err)
		w.client.Pause()
		send(t, c, content(0, 10))
		closed := start(c.Close)
		r.send(wire.Header{Type: stream.MsgFin, Flags: stream.FlagClosed}, nil)
		tp.onQPEvent(ibv.Event{Type: ibv.EventDisconnected})
		require.NoError(t, <-closed)
	})
}

func TestCloseThatDropsBytesDoesNotMissThem(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		w.server.Vanish()
		send(t, p.a, content(0, 10))
		idle(time.Second)
		require.Empty(t, w.client.streams(), "the send has failed")
		require.NoError(t, p.a.SetLinger(0))
		require.NoError(t, p.a.Close())
	})
}

func TestWriteOfEverySizeArrives(t *testing.T) {
	for _, personality := range ibvtest.Personalities() {
		t.Run(personality.Name, func(t *testing.T) {
			simulate(t, setup{fabric: personality.Config, stack: rsock.StackConfig{SegmentSize: 512}}, func(t *testing.T, w *world) {
				p := w.connect()
				for size := 1; size <= 512; size++ {
					send(t, p.a, content(size, size))
					expect(t, p.b, content(size, size))
					idle(0)
				}
			})
		})
	}
}

func TestDeviceThatCopiesOnPostTakesWholeSegments(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{MaxInline: segment}}.tight(128<<20), func(t *testing.T, w *world) {
		w.tapClient(new(tap)).attr = func(a *ibv.DeviceAttr) { a.CopiesOnPost = true }
		p := w.connect()
		send(t, p.a, content(0, 2*payload))
		expect(t, p.b, content(0, 2*payload))
		assert.EqualValues(t, 2, p.a.Stats().SegmentsSent)
	})
}

func TestCreditsGoBackWhileSendsDoNotComplete(t *testing.T) {
	for name, write := range map[string]func(*testing.T, *rsock.Conn){
		"data fills the send queue": func(_ *testing.T, c *rsock.Conn) { startWrite(c, content(0, firstWindow)) },
		"a write is coalesced": func(t *testing.T, c *rsock.Conn) {
			send(t, c, content(0, 400))
			send(t, c, content(0, 10))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := oneCQNoSRQ
			s.stack.SegmentSize = 512
			for depth := 14; depth < 18; depth++ { // so that a chain can end anywhere
				simulate(t, s, func(t *testing.T, w *world) {
					tp := w.tapClient(new(tap))
					tp.attr = func(a *ibv.DeviceAttr) { a.MaxSendDepth = depth }
					p := w.connect()
					tp.hold()
					write(t, p.a)
					idle(0)
					for range 40 {
						send(t, p.b, content(0, 1))
						idle(0)
					}
					before := p.b.Stats().SendCredits
					tp.deliver(slices.DeleteFunc(tp.take(), func(wc ibv.Completion) bool { return wc.Op != ibv.OpRecv })...)
					assert.Greater(t, p.b.Stats().SendCredits, before, "depth %d", depth)
				})
			}
		})
	}
}

func TestCloseWaitsForACreditToSendFin(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		hello := rawHello
		hello.Credits = 4
		r, c := w.rawOpen(hello)
		send(t, c, content(0, 1))
		send(t, c, content(0, 1))
		for c.Stats().SendCredits > 1 { // an update takes the last but one
			require.True(t, r.send(wire.Header{Type: stream.MsgUpdate}, nil))
		}
		closed := start(c.Close)
		require.True(t, r.send(wire.Header{Type: stream.MsgUpdate, Credits: 3}, nil))
		require.NoError(t, <-closed)
		assert.Equal(t, stream.MsgFin, r.heard[len(r.heard)-1].Type)
	})
}

func TestCloseOnIWARPKeepsItsQPUntilTheDisconnectIsAnswered(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		w.tapClient(&tap{disconnect: w.client.Pause})
		require.NoError(t, w.connect().a.Close())
		idle(time.Second)
		assert.Len(t, w.client.streams(), 1, "a flush could undo the disconnect")
		w.client.Resume()
		idle(0)
		assert.Empty(t, w.client.streams())
	})
}
