package anchor_test

import (
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// The clock in these tests is the bubble's.

// vanishWithQuestion has the second host's device take a question, and then drop off the fabric.
func (r *rig) vanishWithQuestion(meanwhile func(*pair)) *pair {
	p := r.connect()
	r.moveToPath(p)
	time.Sleep(time.Second) // until the ticks end: a pause does not stop them
	r.hosts[1].Pause()
	r.t.Cleanup(r.hosts[1].Resume)
	r.write(p.ends[0], []byte("unanswered"))
	meanwhile(p)
	time.Sleep(5 * time.Second)
	r.hosts[1].Silence(simulatedAddrs[1], true)
	require.True(r.t, p.conn(0).OnPath(), "a peer that is only stopped")
	return p
}

func TestPathThatVanishesWithAQuestionIsFoundOut(t *testing.T) {
	cfg := ibvtest.Config{RetryTimeout: 7 * time.Second}
	t.Run("once the anchor has failed", func(t *testing.T) {
		simulated(t, cfg, func(t *testing.T, r *rig) {
			p := r.vanishWithQuestion(func(p *pair) { p.link.Kill(0, syscall.ECONNRESET) })
			start := time.Now()
			_, err := p.ends[0].Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
			assert.Less(t, time.Since(start), 10*time.Second)
		})
	})
	t.Run("under traffic on the anchor", func(t *testing.T) {
		simulated(t, cfg, func(t *testing.T, r *rig) {
			p := r.vanishWithQuestion(func(*pair) {})
			for range 20 {
				r.write(p.ends[0], []byte{1})
				time.Sleep(100 * time.Millisecond)
			}
			assert.False(t, p.conn(0).OnPath())
		})
	})
}

func TestFlappingPortIsShunnedForLongerEachTime(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		var last time.Duration
		for range 4 {
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventPortDown)
			r.await("a move to the anchor", func() bool {
				r.send(p, 0, []byte{1})
				return p.conn(0).Stats().Carrier == "tcp"
			})
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventPortUp)
			up := time.Now()
			r.moveToPath(p)
			require.Greater(t, time.Since(up), last*3/2+100*time.Millisecond)
			last = time.Since(up)
		}
	})
}

// pathAdapters are those that network tcp uses.
func pathAdapters() []ibvtest.Personality {
	return slices.DeleteFunc(ibvtest.Personalities(), func(p ibvtest.Personality) bool { return p.Config.IWARP })
}

// longestWait reads total bytes, and returns the time of the slowest Read.
func longestWait(t *testing.T, from io.Reader, total int) (longest time.Duration) {
	for buf := make([]byte, 64<<10); total > 0; {
		start := time.Now()
		n, err := from.Read(buf)
		require.NoError(t, err)
		longest, total = max(longest, time.Since(start)), total-n
	}
	return longest
}

func TestWriterMovesWithin100msOfAFailureThatOnlyItsReaderHears(t *testing.T) {
	faults := map[string]ibv.EventType{"port down": ibv.EventPortDown, "device fatal": ibv.EventDeviceFatal, "device removed": ibv.EventDeviceRemoved}
	const writes, pause = 400, time.Millisecond
	for _, personality := range pathAdapters() {
		cfg := personality.Config
		cfg.RetryTimeout, cfg.MaxDelay = 7*time.Second, 50*time.Microsecond
		for name, fault := range faults {
			for _, size := range []int{1, 20_000} {
				t.Run(fmt.Sprint(personality.Name, ", ", name, ", writes of ", size), func(t *testing.T) {
					// The failure comes before the first write, or at any phase of the ticks.
					for _, after := range []time.Duration{0, 2 * pause, 27 * pause, 151 * pause, 163 * pause, 174 * pause} {
						simulated(t, cfg, func(t *testing.T, r *rig) {
							p := r.connect()
							r.moveToPath(p)
							time.Sleep(time.Second)
							time.AfterFunc(after, func() { r.hosts[0].Inject(simulatedAddrs[0], fault) })
							go func() {
								for range writes {
									time.Sleep(pause)
									_, err := p.ends[1].Write(make([]byte, size))
									assert.NoError(t, err)
								}
							}()
							assert.Less(t, longestWait(t, p.ends[0], writes*size), 80*time.Millisecond, after)
						})
					}
				})
			}
		}
	}
}

func TestWriterThatHasJustReturnedToItsPathMovesAsSoon(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		for range 5 {
			r.hosts[0].Silence(simulatedAddrs[0], true)
			r.write(p.ends[1], []byte{1})
			assert.Less(t, longestWait(t, p.ends[0], 1), 80*time.Millisecond)
			time.Sleep(time.Second) // a real adapter sends again no sooner
			r.hosts[0].Silence(simulatedAddrs[0], false)
			r.await("the path's return", p.conn(1).OnPath)
			r.moveToPath(p)
		}
	})
}

// fillWindow starts a Write at the second end that is longer than the path's window.
func (r *rig) fillWindow() (p *pair, length int) {
	p, length = r.connect(), 8<<20
	r.moveToPath(p)
	go func() {
		_, err := p.ends[1].Write(make([]byte, length))
		assert.NoError(r.t, err)
	}()
	return p, length
}

func TestSlowReaderIsNoSilenceAndHidesNone(t *testing.T) {
	for _, personality := range pathAdapters() {
		t.Run(personality.Name, func(t *testing.T) {
			for phase := range 5 {
				simulated(t, personality.Config, func(t *testing.T, r *rig) {
					p, length := r.fillWindow()
					time.Sleep(2*time.Second + time.Duration(phase)*26*time.Millisecond)
					assert.Zero(t, p.conn(1).Stats().Moves)
					r.hosts[0].Inject(simulatedAddrs[0], ibv.EventPortDown)
					assert.Less(t, longestWait(t, p.ends[0], length), 80*time.Millisecond)
				})
			}
		})
	}
}

func TestManySlowReadersCostFewProbes(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		const conns, ticksPerSecond = 200, 40
		r.config.ReadBuffer = 32 << 10
		r.openDoor(simulatedAddrs[1])
		var writers sync.WaitGroup
		defer writers.Wait()
		for range conns {
			p := r.connect()
			r.moveToPath(p)
			defer p.conn(1).Reset()
			writers.Go(func() { _, _ = p.ends[1].Write(make([]byte, 128<<10)) })
		}
		time.Sleep(2 * time.Second)
		before := r.hosts[1].Counters().Doorbells
		time.Sleep(time.Second)
		assert.Less(t, r.hosts[1].Counters().Doorbells-before, int64(conns*ticksPerSecond/2))
		assert.Zero(t, r.group.Moves()["silent"])
	})
}

func TestPathThatIsAlwaysSlowSoonStopsSeemingSilent(t *testing.T) {
	simulated(t, ibvtest.Config{MaxDelay: 80 * time.Millisecond, RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		p := r.connect()
		for _, end := range p.ends {
			require.NoError(t, end.SetDeadline(time.Time{}))
		}
		for range 400 {
			r.send(p, 0, []byte{1})
			time.Sleep(200 * time.Millisecond)
		}
		assert.LessOrEqual(t, r.group.Moves()["silent"], uint64(3))
	})
}

func TestPathThatThePeerCannotDoWithoutIsNotYielded(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		p.link.Kill(1, syscall.ECONNRESET)
		time.Sleep(time.Second)
		assert.False(t, r.group.SeizeRoom(t.Context()))
		r.send(p, 1, []byte{1})
		r.replacePath(p)
		time.Sleep(time.Second)
		assert.False(t, r.group.SeizeRoom(t.Context()), "nor is the next")
		r.send(p, 1, []byte{2})
	})
}

func TestCloseIsContentWithAFinishedPathThatWasOnlyLate(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		r.tcpBuffer = 300
		p := r.connect()
		r.moveToPath(p)
		p.link.Hold()
		r.hosts[1].Silence(simulatedAddrs[1], true)
		data := make([]byte, 20_000)
		r.write(p.ends[0], data)
		time.AfterFunc(200*time.Millisecond, func() { r.hosts[1].Silence(simulatedAddrs[1], false) })
		require.NoError(t, p.ends[0].Close())
		r.expect(p.ends[1], data)
		_, err := p.ends[1].Read(data)
		require.ErrorIs(t, err, io.EOF)
		p.link.Kill(0, syscall.ETIMEDOUT)
	})
}
