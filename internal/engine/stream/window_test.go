package stream_test

import (
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

const maxWindow = 4 << 20

// fill writes until the peer has taken nothing for a minute, and returns the count.
func fill(t *testing.T, c *rsock.Conn) int {
	t.Helper()
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(time.Minute)))
	n, err := c.Write(content(0, 2*maxWindow))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, c.SetWriteDeadline(time.Time{}))
	return n
}

// pump moves n bytes one way, to a reader that is waiting for them.
func pump(t *testing.T, p pair, n int) {
	t.Helper()
	var reader sync.WaitGroup
	reader.Go(func() { expect(t, p.b, content(0, n)) })
	idle(0)
	send(t, p.a, content(0, n))
	reader.Wait()
}

func TestWindowGrowsForAReaderThatHasNotBegun(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		p, began := w.connect(), time.Now()
		send(t, p.a, content(0, maxWindow))
		assert.Zero(t, time.Since(began), "no timer")
		assert.Zero(t, fill(t, p.a))
		expect(t, p.b, content(0, maxWindow))
	})
}

func TestWindowGrowsForAReaderThatStopped(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		read := startRead(p.b)
		w.server.Pause() // so that the window fills while the Read is under way
		written := startWrite(p.a, content(0, 1<<20))
		w.server.Resume()
		require.NoError(t, errors.Join(<-read, <-written))
	})
}

func TestWindowNarrowsForAReaderThatWaitsForACore(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		send(t, p.a, content(0, maxWindow))
		idle(0)
		engine(p.b).Evict(false)
		require.Equal(t, maxWindow, p.b.Stats().RecvWindow, "a reader that has stopped keeps its room")
		engine(p.b).Evict(true)
		engine(p.b).Evict(true)
		require.Equal(t, maxWindow, p.b.Stats().RecvWindow, "stalled readers may have caused those")
		engine(p.b).Evict(true)
		engine(p.b).Evict(true)
		require.Equal(t, firstWindow, p.b.Stats().RecvWindow)
		expect(t, p.b, content(0, maxWindow))
		assert.Equal(t, firstWindow, p.b.Stats().RecvWindow, "it does not grow for speed at once")

		engine(p.b).Evict(true)
		engine(p.b).Evict(true)
		require.Equal(t, firstWindow/4, p.b.Stats().RecvWindow, "the least")
		require.Equal(t, maxWindow, fill(t, p.a), "but it grows if the reader stops")
		expect(t, p.b, content(0, maxWindow))
	})
}

func TestWindowDoesNotGrowWithoutAStall(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		for range 100 {
			send(t, p.a, content(0, firstWindow/2-1000))
			expect(t, p.b, content(0, firstWindow/2-1000))
			idle(0)
		}
		require.Zero(t, p.a.Stats().WindowStalls)
		assert.Equal(t, firstWindow, p.b.Stats().RecvWindow)
	})
}

func TestWindowDoesNotGrowForASlowReader(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 2 * firstWindow}}, func(t *testing.T, w *world) {
		// The hog takes the half for stalled readers, and the other has room for a doubling.
		hog := w.connect()
		require.Equal(t, 2*firstWindow, fill(t, hog.a))

		p := w.connect()
		written := startWrite(p.a, content(0, 4*firstWindow))
		for i := range 16 {
			expect(t, p.b, content(i*firstWindow/8, firstWindow/8))
			idle(0)
		}
		assert.Equal(t, firstWindow, p.b.Stats().RecvWindow)
		expect(t, p.b, content(2*firstWindow, 2*firstWindow))
		require.NoError(t, <-written)
	})
}

func TestStalledReadersKeepWithinTheLimitAndLeaveAShare(t *testing.T) {
	const limit, conns = 16 << 20, 12
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: limit}}, func(t *testing.T, w *world) {
		stalled, total := w.connectMany(conns), 0
		for _, p := range stalled {
			total += fill(t, p.a)
		}
		assert.LessOrEqual(t, total, limit*3/4+conns*firstWindow)

		p := w.connect()
		pump(t, p, 8<<20)
		assert.Greater(t, p.b.Stats().RecvWindow, firstWindow, "a reader that keeps up")

		// What they hold stays charged after their peers have gone.
		for _, p := range stalled {
			require.NoError(t, p.a.Close())
		}
		idle(time.Minute)
		waiting := w.connect()
		assert.Equal(t, firstWindow, fill(t, waiting.a))

		written := startWrite(waiting.a, content(0, 1<<20))
		for _, p := range stalled {
			_, err := p.b.WriteTo(io.Discard)
			require.NoError(t, err)
		}
		require.NoError(t, <-written, "it asks again")
	})
}

func TestIdleWindowsGiveWay(t *testing.T) {
	onBothQueues(t, setup{stack: rsock.StackConfig{UnreadLimit: 8 << 20}}, func(t *testing.T, w *world) {
		pairs := w.connectMany(20)
		for _, p := range pairs {
			pump(t, p, 2<<20)
		}
		last := pairs[len(pairs)-1]
		require.Equal(t, firstWindow, last.b.Stats().RecvWindow, "the budget is taken")
		idle(200 * time.Millisecond)
		pump(t, last, 2<<20)
		assert.Greater(t, last.b.Stats().RecvWindow, firstWindow)

		idle(2 * time.Second)
		assert.Zero(t, w.server.grownWindows())
		for _, p := range pairs {
			assert.Equal(t, firstWindow, p.b.Stats().RecvWindow)
			assert.LessOrEqual(t, p.a.Stats().SendWindow, firstWindow)
		}
		exchange(t, 1<<20, pairs...)
	})
}

func TestWindowOutlastsAShortPauseWhileThereIsBudget(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		pump(t, p, 2<<20)
		grown := p.b.Stats().RecvWindow
		idle(900 * time.Millisecond)
		assert.Equal(t, grown, p.b.Stats().RecvWindow)
	})
}

func TestWindowBudgetComesBackHoweverAConnectionEnds(t *testing.T) {
	for name, end := range map[string]func(*testing.T, pair){
		"closed unread": func(t *testing.T, p pair) { require.NoError(t, p.b.Close()) },
		"reset, then read": func(t *testing.T, p pair) {
			require.NoError(t, errors.Join(p.a.SetLinger(0), p.a.Close()))
			idle(0)
			expect(t, p.b, content(0, 1<<20))
		},
		"read, then reset": func(t *testing.T, p pair) {
			expect(t, p.b, content(0, 1<<20))
			require.NoError(t, errors.Join(p.a.SetLinger(0), p.a.Close()))
		},
		"read, then half-closed": func(t *testing.T, p pair) {
			expect(t, p.b, content(0, 1<<20))
			require.NoError(t, p.a.CloseWrite())
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{}, func(t *testing.T, w *world) {
				p := w.connect()
				send(t, p.a, content(0, 1<<20))
				idle(0)
				require.Positive(t, w.server.grownWindows())
				end(t, p)
				idle(0)
				assert.Zero(t, w.server.grownWindows())
			})
		})
	}
}

// rawGrown returns a raw peer, whose window has grown and been retracted, with
// the bytes that it has sent and the highest limit that it heard.
func (w *world) rawGrown() (r *rawPeer, c *rsock.Conn, sent, highest uint64) {
	r, c = w.rawOpen(rawHello)
	r.sendMany(firstWindow)
	expect(w.t, c, make([]byte, firstWindow))
	idle(2 * time.Second)
	r.poll()
	for _, h := range r.heard {
		highest = max(highest, h.Limit)
	}
	require.Greater(w.t, highest, uint64(2*firstWindow))
	last := r.heard[len(r.heard)-1]
	require.Equal(w.t, wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagRetract, Credits: last.Credits, Limit: 2 * firstWindow}, last)
	return r, c, firstWindow, highest
}

func (r *rawPeer) sendMany(n int) bool {
	for chunk := range slices.Chunk(make([]byte, n), payload) {
		if !r.sendData(chunk) {
			return false
		}
	}
	return true
}

func TestPeerThatIgnoresARetractionKeepsItsRoom(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c, sent, highest := w.rawGrown()
		idle(time.Minute)
		assert.EqualValues(t, highest-sent-firstWindow, w.server.grownWindows())
		require.True(t, r.sendMany(int(highest-sent)))
		expect(t, c, make([]byte, highest-sent))
	})
}

func TestPeerIsHeldToARetractionThatItAnswered(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c, _, _ := w.rawGrown()
		require.NoError(t, c.SetReadBuffer(firstWindow))
		r.send(wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagRetracted}, nil)
		assert.Zero(t, w.server.grownWindows())
		r.sendMany(firstWindow + 1)
		_, err := c.WriteTo(io.Discard)
		require.ErrorIs(t, err, syscall.EPROTO)
	})
}

func TestRetractionsAreAnsweredButCannotFlood(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		send(t, c, content(0, 100))
		r.send(wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagRetract, Limit: 300}, nil)
		assert.Equal(t, 200, c.Stats().SendWindow)
		assert.Equal(t, stream.FlagRetracted, r.heard[len(r.heard)-1].Flags)

		for sent := 0; ; sent++ {
			require.Less(t, sent, 1000)
			owed := len(r.heard)
			r.heard = nil
			if !r.send(wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagRetract, Credits: uint16(owed)}, nil) {
				break
			}
		}
		require.ErrorContains(t, readError(c), "flood")
	})
}

func TestWindowsThatCarryATrickleGiveWay(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		pump(t, p, 8<<20)
		for range 100 {
			exchange(t, 100, p)
			idle(20 * time.Millisecond)
		}
		assert.Zero(t, w.server.grownWindows())
	})
}

func TestWritingBeforeReadingWorksBesideWindowsThatNeverGiveWay(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 8 << 20}}, func(t *testing.T, w *world) {
		for range 16 {
			r, c := w.rawOpen(rawHello)
			r.sendMany(firstWindow)
			expect(t, c, make([]byte, firstWindow))
		}
		require.EqualValues(t, 4<<20, w.server.grownWindows())
		p := w.connect()
		assert.Equal(t, maxWindow, fill(t, p.a))
	})
}

func TestPeerCannotClaimAStallThatItNeverHad(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		r.send(wire.Header{Type: stream.MsgData, Flags: stream.FlagBlocked, Length: 1}, []byte("x"))
		expect(t, c, []byte("x"))
		assert.Equal(t, firstWindow, c.Stats().RecvWindow)
	})
}
