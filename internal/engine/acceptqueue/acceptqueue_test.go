package acceptqueue

import (
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newQueue() *Queue[int] { return New[int]("tcp", &net.TCPAddr{Port: 7}) }

func accepts(t *testing.T, q *Queue[int], want int, wantErr error) {
	t.Helper()
	got, err := q.Accept()
	assert.Equal(t, want, got)
	assert.ErrorIs(t, err, wantErr)
}

func TestDeadlineComesBeforeConnections(t *testing.T) {
	q := newQueue()
	q.Push(1)
	q.Push(2)
	require.NoError(t, q.SetDeadline(time.Now()))
	accepts(t, q, 0, os.ErrDeadlineExceeded)
	require.NoError(t, q.SetDeadline(time.Time{}))
	accepts(t, q, 1, nil)
	assert.Equal(t, 1, q.Len())
	accepts(t, q, 2, nil)
}

func TestCloseReturnsTheUnacceptedAndFailsEveryCall(t *testing.T) {
	q := newQueue()
	q.Push(1)
	unaccepted, err := q.Close()
	require.NoError(t, err)
	assert.Equal(t, []int{1}, unaccepted)
	assert.True(t, q.Closed())
	assert.False(t, q.Push(2))
	_, acceptErr := q.Accept()
	_, closeErr := q.Close()
	for op, err := range map[string]error{"accept": acceptErr, "close": closeErr, "set": q.SetDeadline(time.Time{})} {
		assert.Equal(t, &net.OpError{Op: op, Net: "tcp", Addr: q.addr, Err: net.ErrClosed}, err)
	}
}

func TestEveryWaiterSeesTheLatestDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, start := newQueue(), time.Now()
		require.NoError(t, q.SetDeadline(start.Add(time.Second)))
		var waiters sync.WaitGroup
		for range 3 {
			waiters.Go(func() {
				accepts(t, q, 0, os.ErrDeadlineExceeded)
				assert.Equal(t, time.Hour, time.Since(start))
			})
		}
		synctest.Wait()
		require.NoError(t, q.SetDeadline(time.Time{}))
		time.Sleep(time.Minute)
		require.NoError(t, q.SetDeadline(start.Add(time.Hour)))
		waiters.Wait()
	})
}

func TestProducerRunsOnlyOnDemand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, fetched := newQueue(), 0
		var wanted atomic.Bool
		go func() {
			for q.AwaitDemand(func() bool { return wanted.Swap(false) }) {
				if fetched++; fetched == 2 || fetched == 4 {
					q.Fail(io.ErrNoProgress)
				} else {
					q.Push(fetched)
				}
			}
		}()
		settlesAt := func(want int) {
			synctest.Wait()
			assert.Equal(t, want, fetched)
		}
		settlesAt(0)
		accepts(t, q, 1, nil)
		settlesAt(1)
		for range 2 {
			wanted.Store(true)
			q.RecheckDemand()
			settlesAt(2)
		}
		wanted.Store(false)
		accepts(t, q, 3, nil) // the failure came before the call
		accepts(t, q, 0, io.ErrNoProgress)
		settlesAt(4)
		_, _ = q.Close()
	})
}

func TestAFetchThatBeganBeforeAnAcceptDoesNotFailIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue()
		require.True(t, q.AwaitDemand(func() bool { return true }))
		go accepts(t, q, 1, nil)
		synctest.Wait()
		q.Fail(io.ErrNoProgress)
		require.True(t, q.AwaitDemand(func() bool { return false }))
		synctest.Wait()
		q.Push(1)
	})
}

func TestWaiterInABubbleIsWokenFromOutside(t *testing.T) {
	q := newQueue()
	go func() {
		for q.AwaitDemand(func() bool { return false }) {
			q.Push(1)
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		for range 100 {
			accepts(t, q, 1, nil)
		}
	})
	_, _ = q.Close()
}

func TestReservedAcceptOutlastsCloseAndItsDeadline(t *testing.T) {
	ends := map[error]func(*Queue[int]){
		net.ErrClosed:          func(q *Queue[int]) { _, _ = q.Close() },
		os.ErrDeadlineExceeded: func(q *Queue[int]) { _ = q.SetDeadline(time.Now()) },
	}
	for wantErr, end := range ends {
		for _, pushes := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				q, hurried := newQueue(), atomic.Bool{}
				hurry := func() { hurried.Store(true) }
				require.False(t, q.Reserve(hurry))
				if pushes {
					go accepts(t, q, 1, nil)
				} else {
					go accepts(t, q, 0, wantErr)
				}
				synctest.Wait()
				require.True(t, q.Reserve(hurry))
				end(q)
				synctest.Wait()
				require.True(t, hurried.Load())
				if pushes {
					require.True(t, q.Push(1))
					unaccepted, _ := q.Close()
					assert.Empty(t, unaccepted)
				}
				q.Release()
				synctest.Wait()
			})
		}
	}
}
