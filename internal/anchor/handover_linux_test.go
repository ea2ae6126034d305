package anchor_test

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// heartbeat writes a byte now and then, for a minute.
func heartbeat(h *anchor.Handle, period time.Duration) {
	for start := time.Now(); time.Since(start) < time.Minute; {
		time.Sleep(period)
		if _, err := h.Write([]byte{0}); err != nil {
			return
		}
	}
}

func TestAHeartbeatProlongsNoWaitForAStoppedPeer(t *testing.T) {
	for name, call := range map[string]func(*pair){
		"File": func(p *pair) { _ = p.conn(1).Detach() },
		"Close after Control": func(p *pair) {
			_ = p.ends[1].DivertedSyscallConn().Control(func(uintptr) {}) // a simulated socket has no number
			_ = p.ends[1].Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			overSeeds(t, func(t *testing.T, r *rig) {
				p := r.connect()
				r.moveToPath(p)
				time.Sleep(time.Second)
				r.hosts[0].Pause()
				defer r.hosts[0].Resume()
				go heartbeat(p.ends[1], 100*time.Millisecond)
				start := time.Now()
				call(p)
				assert.Less(t, time.Since(start), 5*time.Second)
			})
		})
	}
}

// The process has read a request from the path, and its answers wait in its socket.
func TestFlushAfterARead(t *testing.T) {
	reads := map[string]func(*rig, *pair){
		"past the cut": func(r *rig, p *pair) {
			for p.conn(1).Stats().Carrier != "rdma" {
				r.send(p, 1, []byte("request"))
				time.Sleep(time.Millisecond)
			}
			r.send(p, 1, []byte("bye"))
		},
		"ahead of the anchor": func(r *rig, p *pair) {
			time.AfterFunc(10*time.Millisecond, p.link.Hold())
			r.send(p, 1, []byte("request"))
		},
	}
	leaves := map[string]func(*pair){
		"Close": func(p *pair) { _ = p.ends[0].Close() },
		"Flush": func(p *pair) { p.conn(0).Flush() },
	}
	data := testbed.Bytes(2, 8<<20)
	for where, read := range reads {
		for how, leave := range leaves {
			t.Run(how+" "+where, func(t *testing.T) {
				overSeeds(t, func(t *testing.T, r *rig) {
					p := r.connect()
					require.NoError(t, p.ends[0].SetWriteDeadline(time.Now().Add(time.Second)))
					written, _ := p.ends[0].Write(data)
					read(r, p)
					leave(p)
					p.link.Ends[0].Exit()
					_ = r.stacks[0].Close()

					time.Sleep(time.Second)
					got, err := io.Copy(io.Discard, p.ends[1])
					require.NoError(t, err, "after %d bytes of %d", got, written)
					assert.EqualValues(t, written, got)
				})
			})
		}
	}
}

// awaitEmptySocket waits until the first end has taken all that the second has written to its socket.
func (r *rig) awaitEmptySocket(p *pair) {
	r.await("the header to be taken", func() bool {
		return p.link.Ends[1].Unacknowledged() == 0 && errors.Is(errOf(p.link.Ends[0].Peek(make([]byte, 1))), anchor.ErrWouldBlock)
	})
}

// A process that only writes exits on shm, with no Close. Its peer has only written too.
func TestControlSpoilsNoExitOfThePeer(t *testing.T) {
	for _, control := range []bool{false, true} {
		r := newSHMRig(t)
		r.tcpBuffer = 1 << 20
		p := r.connect()
		for p.conn(1).Stats().Carrier != "shm" {
			r.send(p, 1, []byte("banner"))
		}
		if control {
			_ = p.ends[1].DivertedSyscallConn().Control(func(uintptr) {}) // a simulated socket has no number
		}
		r.write(p.ends[0], []byte("result"))
		r.awaitEmptySocket(p)
		p.link.Ends[0].Exit()
		_ = r.stacks[0].Close()
		time.Sleep(50 * time.Millisecond)
		_, err := io.ReadAll(p.ends[1])
		assert.NoError(t, err, "with Control: %v", control)
	}
}

func TestADivertedFunctionMayBlock(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	for i := range 3 {
		r.write(p.ends[0], []byte("ab"))
		require.NoError(t, p.ends[1].DivertedSyscallConn().Read(func(fd uintptr) bool {
			ready := -1
			for ready < 0 {
				ready, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 3000)
			}
			if assert.Equal(t, 1, ready, "call %d does not see its bytes", i) {
				got := make([]byte, 2)
				if _, _, handled := anchor.ReadDiverted(int(fd), got); !handled {
					_, _ = syscall.Read(int(fd), got)
				}
			}
			return true
		}))
	}
}

// The writer is within RawConn.Write on its socket, as for sendfile, and the reader has peeked.
func TestFileWhileThePeerWritesRaw(t *testing.T) {
	r := newSHMRig(t)
	var refusals []error
	for round := range 50 {
		p := r.connect()
		var stop atomic.Bool
		data, total := testbed.Bytes(4, 1<<20), 0
		written := testbed.Go(func() error {
			for !stop.Load() && total < len(data) {
				if err := p.ends[0].DivertedSyscallConn().Write(func(fd uintptr) bool {
					for i := 0; i < 100 && total < len(data); i++ {
						n, err := unix.Write(int(fd), data[total:total+1])
						if total += max(n, 0); err != nil {
							return !errors.Is(err, unix.EAGAIN)
						}
						time.Sleep(20 * time.Microsecond)
					}
					return true
				}); err != nil {
					return err
				}
			}
			return p.ends[0].CloseWrite()
		})
		r.expect(p.ends[1], data[:1])
		raw, _ := p.ends[1].SyscallConn()
		require.NoError(t, raw.Read(func(fd uintptr) bool {
			n, _, _ := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			return n == 1
		}))
		refusals = append(refusals, p.conn(1).Detach())
		stop.Store(true)
		got, err := io.ReadAll(p.ends[1])
		require.NoError(t, errors.Join(err, testbed.Await(t, written)), "round %d", round)
		require.Equal(t, data[1:total], got)
	}
	require.NoError(t, cmp.Or(refusals...))
}

func heapInUse() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestAStreamThatHasNotJoinedTakesFewNotes(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		path, err := r.door.Dial(r.stacks[0], stack.DialConfig{Config: r.config}, 0)
		require.NoError(t, err)
		defer path.Reset()
		notes := make([]byte, 1<<20)
		before, sent := heapInUse(), 0
		for sent < 30<<20 {
			n := path.TryNote(notes)
			if synctest.Wait(); n == 0 {
				break
			}
			sent += n
		}
		assert.Less(t, heapInUse()-before, 4<<20, "after %d bytes of notes", sent)
	})
}

// The peer has read a long stream, and keeps giving back more of it.
func TestReturnedBytesHaveABound(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		const step, rounds = 16 << 20, 6
		peer, h := r.connectRaw()
		require.NoError(t, h.SetDeadline(time.Time{}))
		scratch := make([]byte, step)
		written := testbed.Go(func() error { return errOf(h.Write(make([]byte, rounds*step))) })
		for left := rounds * step; left > 0; {
			n, err := plainSocket{peer.socket}.Read(scratch)
			require.NoError(t, err)
			left -= n
		}
		require.NoError(t, testbed.Await(t, written))
		time.Sleep(time.Second)
		send := func(notes []byte) {
			for len(notes) > 0 && !peer.path.Ended() {
				notes = notes[peer.path.TryNote(notes):]
				synctest.Wait()
			}
		}
		before := heapInUse()
		for range rounds - 1 {
			send(note(hold, 1, 0))
			held := peer.path.TakeNotes()
			if len(held) == 0 {
				return // it has refused
			}
			var first uint64
			for _, b := range held[6:14] {
				first = first<<8 | uint64(b)
			}
			send(note(resume, first-step, step))
			send(scratch)
			_, _ = plainSocket{peer.socket}.Read(scratch[:1<<20])
			time.Sleep(time.Millisecond)
		}
		assert.Less(t, heapInUse()-before, 48<<20)
		runtime.KeepAlive(scratch)
	})
}

// The peer reads the last bytes of the path only after File, writes, and exits on shm with no Close.
func TestFileSpoilsNoExitOfThePeer(t *testing.T) {
	r := newSHMRig(t)
	r.tcpBuffer = 1 << 20
	p := r.connect()
	r.moveToPath(p)
	r.write(p.ends[1], []byte("go ahead"))
	require.NoError(t, p.conn(1).Detach())
	r.awaitEmptySocket(p)
	r.expect(p.ends[0], []byte("go ahead"))
	r.write(p.ends[0], []byte("result"))
	p.link.Ends[0].Exit()
	got, err := io.ReadAll(p.ends[1])
	require.NoError(t, err)
	assert.Equal(t, "result", string(got))
}

// The connection has lost its path, and another goroutine streams to a slow reader.
func TestFlushDoesNotWaitForLaterWrites(t *testing.T) {
	overSeeds(t, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		require.NoError(t, p.conn(1).Detach())
		require.NoError(t, errors.Join(p.ends[0].SetDeadline(time.Time{}), p.ends[1].SetDeadline(time.Time{})))
		written := testbed.Go(func() error { return errOf(p.ends[0].Write(make([]byte, 16<<20))) })
		go func() {
			for chunk := make([]byte, 64<<10); errOf(p.ends[1].Read(chunk)) == nil; {
				time.Sleep(10 * time.Millisecond)
			}
		}()
		time.Sleep(100 * time.Millisecond)
		p.conn(0).Flush()
		assert.Empty(t, written, "the exit has waited for the whole stream")
	})
}

func TestHeaderNotesShareOneGoroutine(t *testing.T) {
	const notes = 2000
	r := newSHMRig(t)
	peer, h := r.connectRaw()
	require.NoError(t, h.CloseRead()) // so that the function gets a stand-in
	require.NoError(t, h.DivertedSyscallConn().Read(func(uintptr) bool {
		before := runtime.NumGoroutine()
		unsent := append(bytes.Repeat(note(headerNote, 0, 0), notes), note(hold, 0, 0)...)
		r.await("an answer to the last note", func() bool {
			unsent = unsent[peer.path.TryNote(unsent):]
			return len(peer.path.TakeNotes()) > 0
		})
		assert.Less(t, runtime.NumGoroutine()-before, notes/10)
		return true
	}))
}

func TestCloseWaitsLongerForACopy(t *testing.T) {
	for _, copied := range []bool{false, true} {
		overSeeds(t, func(t *testing.T, r *rig) {
			p := r.connect()
			r.moveToPath(p)
			time.Sleep(time.Second)
			r.hosts[0].Pause()
			time.AfterFunc(1500*time.Millisecond, r.hosts[0].Resume)
			p.link.Ends[1].Copied = copied
			_ = p.ends[1].DivertedSyscallConn().Control(func(uintptr) {}) // a simulated socket has no number
			start := time.Now()
			require.NoError(t, p.ends[1].Close())
			assert.Equal(t, copied, time.Since(start) > time.Second)
			time.Sleep(2 * time.Second)
			assert.Equal(t, copied, errors.Is(p.conn(0).Why(), anchor.ErrDetached))
			require.ErrorIs(t, errOf(p.ends[0].Read(make([]byte, 1))), io.EOF)
		})
	}
}

func TestLeavingWaitsForTheEndOfAHold(t *testing.T) {
	for name, leave := range map[string]func(*anchor.Handle){
		"Close": func(h *anchor.Handle) { _ = h.Close() },
		"Flush": func(h *anchor.Handle) { anchor.ConnOf(h).Flush() },
	} {
		t.Run(name, func(t *testing.T) {
			overSeeds(t, func(t *testing.T, r *rig) {
				sockets, link := r.sockets()
				peer, h := r.joinRaw(sockets[0], sockets[1])
				r.write(h, []byte("abc"))
				r.expect(plainSocket{peer.socket}, []byte("abc"))
				time.Sleep(time.Second)
				peer.path.TryNote(note(hold, 1, 0))
				time.Sleep(time.Millisecond) // longer than the fabric's delay
				time.AfterFunc(100*time.Millisecond, func() { peer.path.TryNote(append(note(resume, 1, 2), "bc"...)) })
				leave(h)
				link.Ends[1].Exit()
				got, err := io.ReadAll(plainSocket{peer.socket})
				require.NoError(t, err)
				assert.Equal(t, append(header(0xf7, 1), "bc"...), got)
			})
		})
	}
}
