package anchor_test

import (
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// Stats count the bytes that a path has posted, and not those that wait to be.
func TestReplyIsPostedWhenWriteReturns(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		p := r.connect()
		sent := r.moveToPath(p)
		for round := range 400 {
			require.NoError(t, p.ends[1].SetNoDelay(round < 200))
			reply := testbed.Bytes(uint64(round), 1+rand.N(3000))
			r.send(p, 0, []byte("request"))
			r.write(p.ends[1], reply)
			sent += len(reply)
			require.EqualValues(t, sent, p.conn(1).Stats().BytesSent, "round %d", round)
			r.expect(p.ends[0], reply)
		}
	})
}

func TestStatsOutlivePaths(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		p := r.connect()
		var sent int
		var segments uint64
		for range 5 {
			sent += r.moveToPath(p) + 5000
			r.write(p.ends[0], testbed.Bytes(1, 5000))
			r.replacePath(p)
			r.expect(p.ends[1], testbed.Bytes(1, 5000))
			now := p.conn(1).Stats()
			require.EqualValues(t, sent, now.BytesReceived)
			require.Greater(t, now.SegmentsReceived, segments)
			segments = now.SegmentsReceived
		}
		require.NoError(t, p.ends[0].Close())
		require.NoError(t, p.ends[1].Close())
		assert.EqualValues(t, sent, p.conn(0).Stats().BytesSent)
		assert.EqualValues(t, sent, p.conn(1).Stats().BytesReceived)
		assert.EqualValues(t, 2, r.group.GotPath(r.transport))
	})
}

func TestStatsCountOnceWhatBothCarriersBring(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		peer, h := r.connectRaw()
		data := testbed.Bytes(1, 150)
		r.write(peer.socket, data[:100])
		r.expect(h, data[:100])
		require.True(t, peer.path.Seek(0))
		require.Equal(t, 150, peer.path.TryWrite(data))
		conn := r.listening[r.count].Load()
		r.await("the path's bytes", func() bool { return conn.Stats().SegmentsReceived > 0 })
		for _, unread := range []int{50, 0} {
			stats := conn.Stats()
			assert.EqualValues(t, 150, stats.BytesReceived)
			assert.EqualValues(t, 100, stats.TCPBytesReceived)
			assert.Equal(t, unread, stats.Unread)
			r.expect(h, data[150-unread:])
		}
	})
}

func TestIdleConnectionHasNoGoroutineAndNoTimer(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		p := r.connect()
		for _, use := range []func(){
			func() {},
			func() { r.moveToPath(p) },
			func() { r.send(p, 0, make([]byte, 20000)) },
			func() { r.replacePath(p) },
			func() { r.send(p, 1, make([]byte, 20000)) },
			func() { require.NoError(t, p.ends[0].CloseWrite()) },
		} {
			use()
			r.await("idleness", func() bool {
				stacks := make([]byte, 1<<20)
				stacks = stacks[:runtime.Stack(stacks, true)]
				return !p.conn(0).Ticking() && !p.conn(1).Ticking() && !strings.Contains(string(stacks), "anchor.(*Conn)")
			})
		}
	})
}

func TestPathFinishesWhatAClosedConnectionLeftOnALostAnchor(t *testing.T) {
	for _, stall := range []time.Duration{0, 5 * time.Second} {
		simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
			p := r.connect()
			defer p.link.Hold()()
			data := testbed.Bytes(1, 400<<10) // more than the path's window
			r.write(p.ends[0], data)
			require.NoError(t, p.ends[0].Close())
			time.Sleep(stall)
			got, err := io.ReadAll(p.ends[1])
			require.NoError(t, err)
			require.Equal(t, data, got)
		})
	}
}

func TestCloseIsContentWithAPeerThatHasReadAllAndLeft(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		r.send(p, 0, []byte("last words"))
		r.hosts[1].Silence(simulatedAddrs[1], true)
		r.hosts[1].Inject(simulatedAddrs[1], ibv.EventQPError)
		require.NoError(t, p.ends[1].SetLinger(0))
		require.NoError(t, p.ends[1].Close())
		assert.NoError(t, p.ends[0].Close())
	})
}

// The clock is the bubble's.
func TestMoveDoesNotWaitForASlowTeardown(t *testing.T) {
	for _, writesFirst := range []bool{true, false} {
		simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
			p := r.connect()
			r.moveToPath(p)
			time.Sleep(time.Second)
			r.teardown.Store(int64(10 * time.Second))
			r.hosts[0].Silence(simulatedAddrs[0], true)
			if writesFirst {
				r.write(p.ends[0], []byte("data"))
				time.Sleep(30 * time.Millisecond)
			}
			failed := time.Now()
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventQPError)
			if synctest.Wait(); !writesFirst {
				r.write(p.ends[0], []byte("data"))
			}
			r.expect(p.ends[1], []byte("data"))
			assert.Less(t, time.Since(failed), 100*time.Millisecond)
			assert.EqualValues(t, 1, r.group.Moves()["failed"])
		})
	}
}

// The path has delivered everything both ways, and falls silent before the acknowledgements.
func TestClosingEndsDrainEachOthersDuplicates(t *testing.T) {
	for _, halfClose := range []bool{false, true} {
		simulated(t, ibvtest.Config{RetryTimeout: time.Hour}, func(t *testing.T, r *rig) {
			r.tcpBuffer = 100
			p := r.connect()
			r.moveToPath(p)
			time.Sleep(time.Second)
			data := testbed.Bytes(1, 1000)
			r.hosts[0].Pause() // so that neither Write carries one
			r.hosts[1].Pause()
			r.write(p.ends[0], data)
			r.write(p.ends[1], data)
			if halfClose { // each reader then finds the end on the path
				testbed.All(t, 2, func(i int) error { return p.ends[i].CloseWrite() })
			}
			r.hosts[0].Silence(simulatedAddrs[0], true)
			r.hosts[0].Resume()
			r.hosts[1].Resume()
			r.expect(p.ends[0], data)
			r.expect(p.ends[1], data)
			testbed.All(t, 2, func(i int) error { return p.ends[i].Close() })
		})
	}
}

func TestPeerThatOnlyWritesGetsAResetFromAClosedEnd(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		r.tcpBuffer = 100
		p := r.connect()
		r.moveToPath(p)
		r.hosts[0].Silence(simulatedAddrs[0], true)
		r.write(p.ends[0], make([]byte, 1000))
		require.ErrorIs(t, p.ends[0].Close(), syscall.ETIMEDOUT)
		_, err := p.ends[1].Write(make([]byte, 1<<20))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	})
}

// The end of a direction is sent again on each new path.
func TestHalfClosedConnectionKeepsGettingPaths(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.write(p.ends[0], []byte("request"))
		require.NoError(t, p.ends[0].CloseWrite())
		r.expect(p.ends[1], []byte("request"))
		for range 10 {
			r.replacePath(p)
			r.await("the reply to be on the path", func() bool {
				r.send(p, 1, []byte("reply"))
				time.Sleep(100 * time.Millisecond)
				return p.conn(1).Stats().Carrier == r.transport
			})
		}
		_, err := p.ends[1].Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
	})
}

// The bytes that the anchor has too fill the path's window, so the cut finds no room.
func TestWriteThatWaitsToCutLeavesASilentPath(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: time.Hour}, func(t *testing.T, r *rig) {
		r.config.ReadBuffer = 4 << 10
		require.NoError(t, r.door.Close())
		r.openDoor(simulatedAddrs[1])
		p := r.connect()
		data := testbed.Bytes(1, p.conn(0).Stats().SendWindow)
		release := p.link.Hold()
		r.write(p.ends[0], data)
		front, err := p.ends[1].Peek() // it invites, and unlike a Read frees none of the window
		require.NoError(t, err)
		require.NoError(t, front.Release(0))
		release()
		r.await("idleness", func() bool { return !p.conn(0).Ticking() })
		require.Zero(t, p.conn(0).Stats().SendWindow)

		r.hosts[0].Silence(simulatedAddrs[0], true)
		require.NoError(t, p.ends[0].SetWriteDeadline(time.Now().Add(2*time.Second)))
		r.write(p.ends[0], []byte("more"))
		r.expect(p.ends[1], append(data, "more"...))
	})
}

// The error is for good, so a caller that tries again after a timeout would spin.
func TestDeadPeerIsNoTimeout(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		sockets, link := r.sockets()
		h := r.newEnd(sockets[0], nil)
		link.Kill(0, syscall.ETIMEDOUT)
		for _, call := range []func([]byte) (int, error){h.Read, h.Read, h.Write} {
			_, err := call(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ETIMEDOUT)
			assert.False(t, os.IsTimeout(err))
		}
	})
}

// The anchor acknowledges nothing. The clock is the bubble's.
func TestLingerCoversBothCarriers(t *testing.T) {
	const linger, event = 10 * time.Second, 8 * time.Second
	for name, c := range map[string]struct {
		happen func(r *rig, p *pair, release func())
		want   time.Duration
	}{
		"nothing happens":   {func(*rig, *pair, func()) {}, linger},
		"the path fails":    {func(r *rig, _ *pair, _ func()) { r.hosts[0].Inject(simulatedAddrs[0], ibv.EventQPError) }, linger},
		"the path delivers": {func(_ *rig, p *pair, _ func()) { _, _ = io.Copy(io.Discard, p.ends[1]) }, event},
		"the anchor delivers": {func(r *rig, _ *pair, release func()) {
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventQPError)
			time.Sleep(time.Second)
			release()
		}, event + time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
				p := r.connect()
				require.NoError(t, p.ends[1].SetReadBuffer(4<<10))
				release := sync.OnceFunc(p.link.Hold())
				defer release()
				r.write(p.ends[0], make([]byte, 400<<10)) // more than the path's window
				time.AfterFunc(event, func() { c.happen(r, p, release) })
				require.NoError(t, p.ends[0].SetLinger(int(linger.Seconds())))
				began := time.Now()
				require.NoError(t, p.ends[0].Close())
				assert.InDelta(t, c.want.Seconds(), time.Since(began).Seconds(), 0.3)
			})
		})
	}
}

type countingSocket struct {
	anchor.Socket
	reads atomic.Int32
}

func (s *countingSocket) Read(p []byte) (int, error) {
	s.reads.Add(1)
	return s.Socket.Read(p)
}

// A server may have thousands of these, each for a quarter of an hour.
func TestClosedConnectionWaitsCheaplyForAPeerThatTakesNothing(t *testing.T) {
	for name, pathEnds := range map[string]bool{"with a path": false, "with none": true} {
		t.Run(name, func(t *testing.T) {
			simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
				r.config.ReadBuffer = 4 << 10
				sockets, link := r.sockets()
				socket := &countingSocket{Socket: sockets[1]}
				peer, h := r.joinRaw(sockets[0], socket)
				if pathEnds {
					peer.path.Drop()
				}
				release := link.Hold()
				r.write(h, make([]byte, 100<<10))
				require.NoError(t, h.Close())
				time.Sleep(time.Minute)
				assert.False(t, link.Ends[1].Closed())
				assert.Less(t, socket.reads.Load(), int32(20*60))
				release()
				r.await("the socket to be closed", link.Ends[1].Closed)
			})
		})
	}
}
