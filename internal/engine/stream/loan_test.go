package stream_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// anySize is from 0 to most, and as often small as large.
func anySize(r *rand.Rand, most int) int { return min(most, r.IntN(2<<r.IntN(17))) }

// writeAnyhow sends data in every way that there is, and then FIN.
func writeAnyhow(c *rsock.Conn, r *rand.Rand, data []byte) error {
	next := func(most int) []byte {
		part := data[:anySize(r, min(most, len(data)))]
		data = data[len(part):]
		return part
	}
	for len(data) > 0 {
		var err error
		switch way := r.IntN(7); way {
		case 0:
			_, err = c.Write(next(len(data)))
		case 1:
			_, err = c.WriteBuffers([][]byte{next(100), next(len(data)), next(5000)})
		case 5:
			part := next(len(data))
			_, err = c.ReadFrom(io.LimitReader(bytes.NewReader(part), int64(len(part))))
		case 6:
			var loan rsock.SendBuffer
			part := next(rsock.MaxAtLeast)
			if loan, err = c.BorrowAtLeast(max(len(part), 1)); err == nil {
				copy(loan.Bytes, part)
				_, err = loan.Commit(len(part))
			}
		default:
			var loan rsock.SendBuffer
			if loan, err = c.Borrow(); err != nil {
				return err
			}
			if way == 2 { // this comes first in the stream, and may take the loan's room
				_, err = c.Write(next(len(data)))
			}
			want := copy(loan.Bytes, next(len(loan.Bytes)))
			if n, commitErr := loan.Commit(want); n != want || commitErr != nil {
				return errors.Join(io.ErrShortWrite, commitErr)
			}
		}
		if err != nil {
			return err
		}
	}
	return c.CloseWrite()
}

// readAnyhow reads to the end, and sometimes dawdles over a loan.
func readAnyhow(c *rsock.Conn, r *rand.Rand) (got []byte, err error) {
	buffer := make([]byte, 1<<16)
	for err == nil {
		var loan rsock.RecvBuffer
		least := max(r.IntN(2)*anySize(r, rsock.MaxAtLeast), 1)
		if r.IntN(3) == 0 {
			var n int
			n, err = c.Read(buffer[:anySize(r, len(buffer))])
			got = append(got, buffer[:n]...)
		} else if loan, err = c.PeekAtLeast(least); errors.Is(err, io.ErrUnexpectedEOF) {
			err = nil
		} else if err == nil && len(loan.Bytes) < least {
			err = io.ErrShortBuffer
		} else if err == nil {
			time.Sleep(time.Duration(r.IntN(8)/7) * time.Millisecond)
			n := anySize(r, len(loan.Bytes))
			got = append(got, loan.Bytes[:n]...)
			err = loan.Release(n)
		}
	}
	return got, err
}

func TestLoansMixWithWriteAndRead(t *testing.T) {
	for seed := range uint64(32) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			s := setup{
				fabric: ibvtest.Config{Seed: seed, MaxDelay: time.Duration(r.IntN(3)) * 20 * time.Microsecond, IWARP: r.IntN(4) == 0},
				stack:  rsock.StackConfig{NoSRQ: r.IntN(3) == 0, SegmentSize: r.IntN(2) * 2000},
				conn:   rsock.Config{ReadBuffer: r.IntN(3) * 5000},
			}
			if r.IntN(2) == 0 {
				s = s.tight(80 * tightSegment)
			}
			simulate(t, s, func(t *testing.T, w *world) {
				var wg sync.WaitGroup
				p, q := w.connect(), w.connect()
				for i, way := range []pair{p, {p.b, p.a}, q} {
					data, seed := content(i, 300_000), r.Uint64()
					wg.Go(func() { assert.NoError(t, writeAnyhow(way.a, rand.New(rand.NewPCG(seed, 1)), data)) })
					wg.Go(func() {
						got, err := readAnyhow(way.b, rand.New(rand.NewPCG(seed, 2)))
						assert.Equal(t, io.EOF, err)
						assert.True(t, bytes.Equal(data, got), "wrong bytes")
					})
				}
				wg.Wait()
				idle(time.Second)
				assert.Zero(t, w.client.stats().SendPoolInUse+w.server.stats().SendPoolInUse)
			})
		})
	}
}

func borrow(t *testing.T, c *rsock.Conn) rsock.SendBuffer {
	t.Helper()
	loan, err := c.Borrow()
	require.NoError(t, err)
	return loan
}

func peek(t *testing.T, c *rsock.Conn) rsock.RecvBuffer {
	t.Helper()
	loan, err := c.Peek()
	require.NoError(t, err)
	return loan
}

func errorOf[T any](_ T, err error) error { return err }

func TestLoansCopyNothing(t *testing.T) {
	var landed *byte
	s := setup{fabric: ibvtest.Config{Tap: func(m ibvtest.Message) {
		if len(m.Data) == segment {
			landed = &m.Data[segment-payload]
		}
	}}}
	onBothQueues(t, s, func(t *testing.T, w *world) {
		p := w.connect()
		out := borrow(t, p.a)
		require.Equal(t, payload, copy(out.Bytes, content(0, segment)))
		assert.Equal(t, stride, w.client.stats().SendPoolInUse, "the loan is registered memory")
		w.client.Pause()
		require.NoError(t, errorOf(out.Commit(payload)))
		assert.Equal(t, stride, w.client.stats().SendPoolInUse, "and is what the device holds")

		in := peek(t, p.b)
		assert.Same(t, landed, &in.Bytes[0])
		assert.True(t, bytes.Equal(content(0, payload), in.Bytes))
		require.NoError(t, in.Release(payload))
	})
}

func TestLoansKeepToDeadlinesAndTheWindow(t *testing.T) {
	onBothQueues(t, setup{conn: rsock.Config{ReadBuffer: smallWindow}}, func(t *testing.T, w *world) {
		p, data := w.connect(), content(0, smallWindow+500)
		timesOut := func(c *rsock.Conn, call func() error) {
			t.Helper()
			began := time.Now()
			require.NoError(t, c.SetDeadline(began.Add(time.Second)))
			err := call()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.True(t, requireAs[*net.OpError](t, err).Timeout())
			assert.Equal(t, time.Second, time.Since(began))
		}
		timesOut(p.b, func() error { return errorOf(p.b.Peek()) })

		send(t, p.a, data[:3000])
		out := borrow(t, p.a)
		require.Len(t, out.Bytes, smallWindow-3000)
		send(t, p.a, data[3000:3500])
		timesOut(p.a, func() error {
			n, err := out.Commit(copy(out.Bytes, data[3500:]))
			assert.Equal(t, smallWindow-3500, n, "the count is what fitted")
			return err
		})
		timesOut(p.a, func() error { return errorOf(p.a.Borrow()) })
		require.ErrorIs(t, errorOf(p.b.Peek()), os.ErrDeadlineExceeded, "an expired deadline beats waiting data")

		require.NoError(t, errors.Join(p.a.SetDeadline(time.Time{}), p.b.SetDeadline(time.Time{})))
		in := peek(t, p.b)
		borrowed := start(func() (err error) { out, err = p.a.Borrow(); return err })
		require.Empty(t, borrowed, "bytes on loan still fill the window")
		require.NoError(t, in.Release(3000))
		require.NoError(t, <-borrowed)
		require.NoError(t, errorOf(out.Commit(copy(out.Bytes, data[smallWindow:]))))
		expect(t, p.b, data[3000:])
	})
}

func TestMisuseOfALoanIsAnError(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		p, data := w.connect(), content(0, 5000)
		require.ErrorIs(t, errorOf(rsock.SendBuffer{}.Commit(0)), rsock.ErrReturned)
		require.ErrorIs(t, rsock.RecvBuffer{}.Release(0), rsock.ErrReturned)

		stale := borrow(t, p.a)
		require.NoError(t, errorOf(stale.Commit(0)))
		out := borrow(t, p.a)
		assert.Len(t, out.Bytes, cap(out.Bytes), "append cannot reach a neighbour")
		require.ErrorIs(t, errorOf(p.a.Borrow()), rsock.ErrBorrowed)
		require.ErrorIs(t, errorOf(stale.Commit(1)), rsock.ErrReturned)
		require.ErrorContains(t, errorOf(out.Commit(-1)), "outside")
		require.ErrorContains(t, errorOf(out.Commit(len(out.Bytes)+1)), "outside")
		require.NoError(t, errorOf(out.Commit(copy(out.Bytes, data))))
		require.ErrorIs(t, errorOf(out.Commit(1)), rsock.ErrReturned)

		out = borrow(t, p.a)
		require.NoError(t, p.a.CloseWrite())
		require.ErrorIs(t, errorOf(out.Commit(2000)), syscall.EPIPE)
		require.ErrorIs(t, errorOf(p.a.Borrow()), syscall.EPIPE)

		old := peek(t, p.b)
		require.NoError(t, old.Release(0))
		in := peek(t, p.b)
		assert.Len(t, in.Bytes, cap(in.Bytes))
		require.ErrorIs(t, errorOf(p.b.Peek()), rsock.ErrBorrowed)
		require.ErrorIs(t, readError(p.b), rsock.ErrBorrowed)
		require.ErrorIs(t, old.Release(1), rsock.ErrReturned)
		require.ErrorContains(t, in.Release(-1), "outside")
		require.ErrorContains(t, in.Release(len(in.Bytes)+1), "outside")
		require.NoError(t, in.Release(10))
		require.ErrorIs(t, in.Release(10), rsock.ErrReturned)

		expect(t, p.b, data[10:])
		assert.Equal(t, io.EOF, errorOf(p.b.Peek()))
		idle(0)
		assert.Zero(t, w.client.stats().SendPoolInUse)
	})
}

func TestLoansOutliveWhatTheyCameFrom(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*world, *rsock.Conn) error
		want error
		// readable says that the bytes not released can still be read.
		readable bool
	}{
		"Close":       {func(_ *world, c *rsock.Conn) error { return c.Close() }, net.ErrClosed, false},
		"Stack.Close": {func(w *world, _ *rsock.Conn) error { return w.client.stack.Close() }, net.ErrClosed, true},
		"device removal": {func(w *world, _ *rsock.Conn) error {
			w.client.Inject(w.client.addr.Addr(), ibv.EventDeviceRemoved)
			return nil
		}, syscall.ENETDOWN, true},
	} {
		t.Run(name, func(t *testing.T) {
			onBothQueues(t, setup{}, func(t *testing.T, w *world) {
				p, data := w.connect(), content(0, 3*payload)
				send(t, p.b, data)
				idle(0)
				out, in := borrow(t, p.a), peek(t, p.a)
				require.NoError(t, c.end(w, p.a))
				idle(time.Minute)
				assert.Zero(t, w.client.Counters().PinnedBytes, "loans hold up no release")

				// The fabric really unmaps, so a wrong step here is a crash.
				copy(out.Bytes, data)
				assert.True(t, bytes.Equal(data[:payload], in.Bytes))
				n, err := out.Commit(len(out.Bytes))
				require.ErrorIs(t, err, c.want)
				assert.Zero(t, n)
				if err = in.Release(100); c.readable {
					require.NoError(t, err)
					expect(t, p.a, data[100:])
				} else {
					require.ErrorIs(t, err, c.want)
				}
				require.ErrorIs(t, errorOf(p.a.Peek()), c.want)
				require.ErrorIs(t, errorOf(p.a.Borrow()), c.want)
				require.ErrorIs(t, in.Release(0), rsock.ErrReturned)
			})
		})
	}
}

func TestHoardersStarveNobody(t *testing.T) {
	onBothQueues(t, setup{}.tight(8<<20), func(t *testing.T, w *world) {
		// More hoarders than the send pool has buffers.
		hoarders, began := w.connectMany(60), time.Now()
		var outs []rsock.SendBuffer
		var ins []rsock.RecvBuffer
		for i, p := range hoarders {
			send(t, p.b, content(i, 5000))
			out := borrow(t, p.a)
			copy(out.Bytes, content(i+1, 5000))
			outs, ins = append(outs, out), append(ins, peek(t, p.a))
		}
		p := w.connect()
		exchange(t, 2<<20, p)
		assert.Zero(t, time.Since(began), "nobody waited for a timer")
		assert.Less(t, p.a.Stats().SegmentsSent, uint64(1000), "nor fell back on inline sends")

		idle(time.Minute)
		for i, p := range hoarders {
			assert.True(t, bytes.Equal(content(i, 5000), ins[i].Bytes), "a loan was used for something else")
			require.NoError(t, errors.Join(ins[i].Release(5000), errorOf(outs[i].Commit(5000))))
			expect(t, p.b, content(i+1, 5000))
		}
	})
}

func TestShortLoansShareMessages(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		const loans, size = 60, 2000
		p := w.connect()
		w.lockstep()
		for chunk := range slices.Chunk(content(0, loans*size), size) {
			out := borrow(t, p.a)
			require.NoError(t, errorOf(out.Commit(copy(out.Bytes, chunk))))
		}
		w.turns()
		expect(t, p.b, content(0, loans*size))
		assert.Less(t, p.a.Stats().SegmentsSent, uint64(loans/4))

		require.NoError(t, errorOf(borrow(t, p.a).Commit(payload)))
		w.turns()
		out := borrow(t, p.a)
		assert.Equal(t, stride, w.client.stats().SendPoolInUse, "a long one ends the run")
		require.NoError(t, errorOf(out.Commit(0)))
	})
}
