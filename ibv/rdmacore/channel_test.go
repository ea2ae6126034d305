//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A pipeChannel has a pipe in place of the kernel's channel: a byte is an event.
type pipeChannel struct {
	completionChannel
	in              int
	fetched, missed atomic.Int64
}

func newPipeChannel(t testing.TB) *pipeChannel {
	var ends [2]int
	require.NoError(t, unix.Pipe2(ends[:], unix.O_CLOEXEC))
	c := &pipeChannel{in: ends[1]}
	var event [1]byte
	require.NoError(t, c.open(int32(ends[0]), func(uintptr) bool {
		if n, _ := unix.Read(ends[0], event[:]); n != 1 {
			c.missed.Add(1)
			return false
		}
		c.fetched.Add(1)
		return true
	}))
	t.Cleanup(func() {
		c.close()
		_, _ = unix.Close(ends[0]), unix.Close(ends[1])
	})
	return c
}

func (c *pipeChannel) signal() { _, _ = unix.Write(c.in, heapBytes[:1]) }

// waitAs waits once, with the pace's decision made for it.
func (c *pipeChannel) waitAs(brisk bool) error {
	c.pace = pace{brisk: brisk}
	return c.block()
}

func TestBlockingWaitReadsOnlyWhatIsThere(t *testing.T) {
	c := newPipeChannel(t)
	require.NoError(t, c.waitAs(true))
	require.True(t, c.blocking)
	for range 100 {
		go c.signal()
		for before := c.fetched.Load(); c.fetched.Load() == before; {
			require.NoError(t, c.waitAs(true))
		}
	}
	assert.Zero(t, c.missed.Load())
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		c.signal()
		_ = c.waitAs(true)
	}))
}

func TestSilenceGivesTheThreadBack(t *testing.T) {
	c := newPipeChannel(t)
	require.NoError(t, c.waitAs(true))
	for c.blocking {
		require.NoError(t, c.block())
	}
	assert.False(t, threadHeld.Load())
	c.signal()
	require.NoError(t, c.block())
	assert.EqualValues(t, 1, c.fetched.Load())
}

func TestSecondWaiterParks(t *testing.T) {
	c := newPipeChannel(t)
	threadHeld.Store(true)
	defer threadHeld.Store(false)
	c.signal()
	require.NoError(t, c.waitAs(true))
	assert.False(t, c.blocking)
	assert.EqualValues(t, 1, c.fetched.Load())
}

// A loss shows as a parked wait that never ends.
func TestNoWakeOrEventIsLostBetweenTheWays(t *testing.T) {
	c := newPipeChannel(t)
	for round := range int64(3000) {
		var woken atomic.Bool
		go func() {
			if woken.Store(true); round%2 == 0 {
				c.wake()
			} else {
				c.signal()
			}
		}()
		for !woken.Load() || c.fetched.Load() < (round+1)/2 {
			require.NoError(t, c.waitAs(round%7 < 3))
		}
	}
}

func TestWakeEndsOneBlockingWait(t *testing.T) {
	c := newPipeChannel(t)
	require.True(t, c.startBlocking())
	c.wake()
	c.wake()
	assert.True(t, c.sleepInKernel())
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(c.bell), Events: unix.POLLIN}}, 0)
	assert.LessOrEqual(t, ready, 0)
}

func TestCloseEndsEitherWayAndLeavesNoDescriptor(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	before := descriptors()
	t.Run("rounds", func(t *testing.T) {
		for round := range 60 {
			c, ended := newPipeChannel(t), make(chan error)
			go func() {
				var err error
				for err == nil {
					err = c.waitAs(round%3 > 0)
				}
				ended <- err
			}()
			time.Sleep(time.Duration(round) * 5 * time.Microsecond) // to meet each step
			require.True(t, c.close())
			require.ErrorIs(t, <-ended, net.ErrClosed)
			require.ErrorIs(t, c.park(), net.ErrClosed)
			c.wake()
		}
	})
	assert.LessOrEqual(t, descriptors(), before)
}

func TestPaceBlocksOnlyWhenBriskAndAlone(t *testing.T) {
	spare := schedulerLoad{processors: 2, running: 1}
	for name, c := range map[string]struct {
		gap         time.Duration
		load        schedulerLoad
		least, most float64
	}{
		"brisk":                {100 * time.Microsecond, spare, 0.95, 1},
		"slow":                 {2 * briskWait, spare, 0, 0},
		"one processor":        {100 * time.Microsecond, schedulerLoad{processors: 1, running: 1}, 0, 0},
		"goroutines are ready": {100 * time.Microsecond, schedulerLoad{processors: 2, running: 2, runnable: 1}, 0, 0},
		"no processor is idle": {100 * time.Microsecond, schedulerLoad{processors: 2, running: 2}, 0, 0.07},
	} {
		replace(t, &readLoad, func() schedulerLoad { return c.load })
		synctest.Test(t, func(t *testing.T) {
			const waits = 5000
			var p pace
			blocked := 0.0
			for range waits {
				if time.Sleep(c.gap); p.favorsBlocking() {
					blocked++
				}
			}
			assert.GreaterOrEqual(t, blocked/waits, c.least, name)
			assert.LessOrEqual(t, blocked/waits, c.most, name)
		})
	}
}

func TestTheRuntimeReportsItsLoad(t *testing.T) {
	load := readLoad()
	assert.EqualValues(t, runtime.GOMAXPROCS(0), load.processors)
	assert.Positive(t, load.running)
}

// BenchmarkEvent bounces a byte off cat. A C program waits in a bare read.
func BenchmarkEvent(b *testing.B) {
	for name, wait := range map[string]func(*completionChannel) error{
		"park": (*completionChannel).park, "block": (*completionChannel).block,
		"bare read": func(c *completionChannel) error {
			if !c.blocking && c.startBlocking() {
				return unix.SetNonblock(int(c.fd), false)
			}
			c.fetch(0)
			return nil
		},
	} {
		b.Run(name, func(b *testing.B) {
			c := newPipeChannel(b)
			var ends [2]int
			require.NoError(b, unix.Pipe2(ends[:], unix.O_CLOEXEC))
			pid, err := syscall.ForkExec("/bin/cat", []string{"cat"}, &syscall.ProcAttr{Files: []uintptr{uintptr(ends[0]), uintptr(c.in)}})
			require.NoError(b, err)
			// As with a device, another goroutine waits in the poller.
			other := newPipeChannel(b)
			go func() { _ = other.park() }()
			for b.Loop() {
				_, _ = unix.Write(ends[1], []byte{0})
				for before := c.fetched.Load(); c.fetched.Load() == before; {
					_ = wait(&c.completionChannel)
				}
			}
			_, _ = unix.Close(ends[0]), unix.Close(ends[1])
			_, _ = unix.Wait4(pid, nil, 0, nil)
		})
	}
}
