package stream_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// sendBlocked has half of c's window read, then sends one byte, and says that
// the window holds back more.
func (r *rawPeer) sendBlocked(c *rsock.Conn) {
	r.carryHalf(c)
	require.True(r.w.t, r.send(wire.Header{Type: stream.MsgData, Flags: stream.FlagBlocked, Length: 1}, []byte{0}))
}

func (r *rawPeer) carryHalf(c *rsock.Conn) {
	const part = firstWindow / 32
	for left := c.Stats().RecvWindow / 2; left > 0; left -= part {
		owed := len(r.heard)
		r.heard = nil
		require.True(r.w.t, r.send(wire.Header{Type: stream.MsgData, Credits: uint16(owed), Length: part}, make([]byte, part)))
		expect(r.w.t, c, make([]byte, part))
	}
}

func TestWriterSaysWhenItHasUsedUpTheWindow(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		send(t, c, content(0, rawHello.Window-1))
		idle(0)
		send(t, c, content(0, 1))
		r.poll()
		last := len(r.heard) - 1
		assert.Zero(t, r.heard[last-1].Flags)
		assert.Equal(t, stream.FlagBlocked, r.heard[last].Flags)
	})
}

func TestWindowGrowsOnceForEachStall(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 2 * (maxWindow - firstWindow)}}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		for _, want := range []int{4 * firstWindow, maxWindow, maxWindow} {
			r.sendBlocked(c)
			r.sendMany(2)
			for range 3 {
				expect(t, c, []byte{0})
				require.Equal(t, want, c.Stats().RecvWindow)
			}
			require.EqualValues(t, want-firstWindow, w.server.grownWindows())
		}
	})
}

func TestWindowGrowsOnlyWhereItMay(t *testing.T) {
	for name, c := range map[string]struct {
		unreadLimit int64
		// meanwhile comes between the stall and the Read.
		meanwhile func(*rawPeer, *rsock.Conn) error
		want      int
	}{
		"budget for four times": {unreadLimit: 6 * firstWindow, want: 4 * firstWindow},
		"budget for twice":      {unreadLimit: 6*firstWindow - 1, want: 2 * firstWindow},
		"no budget":             {unreadLimit: 2*firstWindow - 1, want: firstWindow},
		"fixed": {want: firstWindow, meanwhile: func(_ *rawPeer, c *rsock.Conn) error {
			return c.SetReadBuffer(firstWindow)
		}},
		"after FIN": {want: firstWindow, meanwhile: func(r *rawPeer, _ *rsock.Conn) error {
			r.send(wire.Header{Type: stream.MsgFin}, nil)
			return nil
		}},
		"after a reset": {want: firstWindow, meanwhile: func(r *rawPeer, _ *rsock.Conn) error {
			return r.endpoint.Disconnect()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: c.unreadLimit}}, func(t *testing.T, w *world) {
				r, conn := w.rawOpen(rawHello)
				r.sendBlocked(conn)
				if c.meanwhile != nil {
					require.NoError(t, c.meanwhile(r, conn))
					idle(0)
				}
				expect(t, conn, []byte{0})
				assert.Equal(t, c.want, conn.Stats().RecvWindow)
			})
		})
	}
}

func TestFullWindowGrowsOnlyForAReadThatTakesHalf(t *testing.T) {
	for size, want := range map[int]int{firstWindow/2 - 1: firstWindow, firstWindow / 2: 4 * firstWindow} {
		simulate(t, setup{}, func(t *testing.T, w *world) {
			r, c := w.rawOpen(rawHello)
			read := start(func() error {
				_, err := io.ReadFull(c, make([]byte, size))
				return err
			})
			w.server.Pause() // so that the window fills while the Read is under way
			require.True(t, r.sendMany(firstWindow))
			w.server.Resume()
			require.NoError(t, <-read)
			assert.Equal(t, want, c.Stats().RecvWindow, "after a Read of %d", size)
		})
	}
}

func TestFullWindowGrowsOnlyOnceItsReaderHasStopped(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		startRead(c)
		w.server.Pause()
		require.True(t, r.sendMany(firstWindow))
		w.server.Resume()
		for range 50 {
			idle(40 * time.Millisecond)
			expect(t, c, []byte{0})
		}
		require.Equal(t, firstWindow, c.Stats().RecvWindow)
		idle(100 * time.Millisecond)
		r.poll()
		assert.Greater(t, r.heard[len(r.heard)-1].Limit, uint64(4*firstWindow))
	})
}

func TestWindowDoesNotGrowWhileUnreadBytesAreOverTheLimit(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 2 * firstWindow}}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		r.sendBlocked(c)
		for _, p := range w.connectMany(3) {
			send(t, p.a, content(0, firstWindow-1))
			abort(t, p.a) // which moves the bytes to ordinary memory
		}
		expect(t, c, []byte{0})
		assert.Zero(t, w.server.grownWindows())
	})
}

func TestGrownWindowShrinksOnceLittleMoves(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		r.sendBlocked(c)
		expect(t, c, []byte{0})
		for range 10 {
			idle(900 * time.Millisecond)
			require.Equal(t, 4*firstWindow, c.Stats().RecvWindow)
			r.carryHalf(c)
		}
		r.sendMany(10)
		idle(1100 * time.Millisecond)
		assert.Equal(t, firstWindow+10, c.Stats().RecvWindow)
	})
}

type refusingWriter struct{}

func (refusingWriter) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

func TestBytesThatAreReadAgainOpenTheWindowOnce(t *testing.T) {
	simulate(t, fixedWindow, func(t *testing.T, w *world) {
		p := w.connect()
		send(t, p.a, content(0, 3000))
		idle(0)
		_, err := p.b.WriteTo(refusingWriter{})
		require.ErrorIs(t, err, io.ErrClosedPipe)
		for read := 0; read < 3000; read += 1000 {
			assert.Equal(t, 3000-read, p.b.Stats().Unread)
			expect(t, p.b, content(read, 1000))
		}
		exchange(t, 1000, p)
		send(t, p.b, content(0, 1))
		idle(0)
		assert.Equal(t, firstWindow, p.a.Stats().SendWindow)
	})
}

func TestWindowThatIsFixedAfterGrowingGivesBackItsBudget(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		pump(t, p, 2<<20)
		require.Positive(t, w.server.grownWindows())
		require.NoError(t, p.b.SetReadBuffer(2*maxWindow))
		idle(time.Minute)
		assert.Zero(t, w.server.grownWindows())
		assert.Equal(t, 2*maxWindow, p.a.Stats().SendWindow)
	})
}

func TestWindowGrowsOnlyUntilItCoversAFirmShare(t *testing.T) {
	for share, want := range map[int]int{1000: firstWindow, firstWindow: firstWindow, firstWindow + 1: 4 * firstWindow, 0: maxWindow} {
		simulate(t, setup{}, func(t *testing.T, w *world) {
			r, c := w.rawOpen(rawHello)
			for range 3 {
				r.sendBlocked(c)
				engine(c).HoldFirmly(share)
				expect(t, c, []byte{0})
			}
			assert.Equal(t, want, c.Stats().RecvWindow, "a share of %d", share)
		})
	}
}

func TestWindowKeepsItsFirstSizeUnderAFirmShare(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 2 * firstWindow}}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		spill := func(share, times int) (window int) {
			engine(c).HoldFirmly(share)
			for range times {
				engine(c).Evict(true)
			}
			return c.Stats().RecvWindow
		}
		r.sendBlocked(c)
		expect(t, c, []byte{0})
		require.Equal(t, 2*firstWindow, c.Stats().RecvWindow)
		assert.Equal(t, firstWindow, spill(1, 3))
		assert.Equal(t, firstWindow, spill(1, 3))
		assert.Equal(t, firstWindow, spill(0, 1), "earlier spills do not count once the grip eases")
		assert.Equal(t, firstWindow/4, spill(0, 2))
		assert.Equal(t, firstWindow, spill(1, 0))
	})
}
