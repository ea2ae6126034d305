package anchor_test

import (
	"errors"
	"io"
	"net"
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
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/loan"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// plainSocket reads a simulated socket as a program would that knows nothing of us.
type plainSocket struct{ anchor.Socket }

func (s plainSocket) Read(p []byte) (int, error) {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		if n, err := s.Socket.Read(p); !errors.Is(err, anchor.ErrWouldBlock) || time.Since(start) > testbed.Patience {
			return n, err
		}
	}
}

func TestDetachLeavesExactlyTheUnreadStream(t *testing.T) {
	for name, between := range map[string]func(*rig, *pair){
		"on the path": func(*rig, *pair) {},
		"on a path that has failed since": func(r *rig, p *pair) {
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventQPError)
			synctest.Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
				p, data := r.connect(), testbed.Bytes(1, 200_000)
				r.moveToPath(p)
				r.write(p.ends[0], data[:100_000])
				r.write(p.ends[1], []byte("reply"))
				r.expect(p.ends[1], data[:777])
				time.Sleep(time.Second)
				between(r, p)
				r.write(p.ends[0], data[100_000:150_000])

				require.NoError(t, p.conn(1).Detach())
				r.write(p.ends[0], data[150_000:])
				r.write(p.link.Ends[1], []byte(" in plain"))
				r.expect(plainSocket{p.link.Ends[1]}, data[777:])
				r.expect(p.ends[0], []byte("reply in plain"))
				time.Sleep(time.Second)
				for end := range p.ends {
					assert.False(t, p.conn(end).OnPath())
					assert.False(t, p.conn(end).NeedsPath())
					assert.ErrorIs(t, p.conn(end).Why(), anchor.ErrDetached)
					assert.Empty(t, r.stacks[end].Streams())
				}
			})
		})
	}
}

func TestDetachFailsWithAStoppedPeerAndTheConnectionGoesOn(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		r.write(p.ends[0], []byte("unread"))
		time.Sleep(time.Second) // a paused host's timers would still poll
		r.hosts[0].Pause()
		require.ErrorContains(t, p.conn(1).Detach(), "in time")
		r.hosts[0].Resume()
		r.expect(p.ends[1], []byte("unread"))
		r.moveToPath(p)
		require.NoError(t, p.conn(1).Detach())
	})
}

func TestDetachIsRefused(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		r.write(p.ends[0], []byte("lent"))
		lent, err := p.ends[1].Peek()
		require.NoError(t, err)
		require.ErrorIs(t, p.conn(1).Detach(), loan.ErrBorrowed)
		require.NoError(t, lent.Release(4))

		p.link.Kill(1, syscall.ETIMEDOUT)
		synctest.Wait()
		require.ErrorIs(t, p.conn(1).Detach(), syscall.ECONNRESET)
		r.send(p, 0, []byte("on the path alone"))
		require.NoError(t, p.ends[1].Close())
		require.ErrorIs(t, p.conn(1).Detach(), net.ErrClosed)
	})
}

func TestHoldLapses(t *testing.T) {
	for first, want := range map[byte]error{'a': nil, 0xf7: anchor.ErrDoubt} {
		simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
			peer, h := r.connectRaw()
			peer.path.TryNote(note(hold, 1, 0))
			synctest.Wait()
			start := time.Now()
			_, err := h.Write([]byte{first})
			require.ErrorIs(t, err, want)
			assert.InDelta(t, 2, time.Since(start).Seconds(), 0.3)
			if want == nil {
				r.expect(plainSocket{peer.socket}, []byte{first})
			}
		})
	}
}

func TestFlushMakesAnExitClean(t *testing.T) {
	for name, before := range map[string]func(*rig, *pair){
		"both carriers": func(*rig, *pair) {},
		"a silent path": func(r *rig, _ *pair) { r.hosts[0].Silence(simulatedAddrs[0], true) },
		"no anchor": func(_ *rig, p *pair) {
			p.link.Kill(0, syscall.ETIMEDOUT)
			p.link.Kill(1, syscall.ETIMEDOUT)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulated(t, ibvtest.Config{MaxDelay: time.Millisecond, RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
				p, data := r.connect(), testbed.Bytes(2, 100_000)
				r.moveToPath(p)
				blocked := testbed.Go(func() error { return errOf(p.ends[0].Read(make([]byte, 1))) })
				before(r, p)
				r.write(p.ends[0], data)
				p.conn(0).Flush()
				require.Empty(t, blocked, "a call has failed, which its program might report")
				p.link.Ends[0].Exit()
				_ = r.stacks[0].Close()

				got, err := io.ReadAll(p.ends[1])
				require.NoError(t, err)
				assert.Equal(t, data, got)
			})
		})
	}
}

func errOf(_ int, err error) error { return err }

// A hookedSocket calls its hook once, before the next Read.
type hookedSocket struct {
	anchor.Socket
	hook atomic.Pointer[func()]
}

func (s *hookedSocket) Read(p []byte) (int, error) {
	if hook := s.hook.Swap(nil); hook != nil {
		(*hook)()
	}
	return s.Socket.Read(p)
}

// connectSlowly returns a connection on its path. The dialing end joins each path
// 100 ms after the listening end, and takes few notes until then.
func (r *rig) connectSlowly() (p *pair, listening *hookedSocket) {
	sockets, link := r.sockets()
	p, listening = &pair{link: link}, &hookedSocket{Socket: sockets[1]}
	p.ends[0], p.keeper.Delay = r.newEnd(sockets[0], &p.keeper), time.Millisecond
	p.ends[1], p.number = r.listen(listening)
	p.keeper.Start(p.conn(0), func() {
		s, err := r.door.Dial(r.stacks[0], stack.DialConfig{Config: r.config}, p.number)
		require.NoError(r.t, err)
		require.NoError(r.t, p.conn(0).Join(s, func() error {
			defer time.Sleep(100 * time.Millisecond)
			return anchortest.Prove(s)
		}))
	})
	p.keeper.Replace()
	r.moveToPath(p)
	return p, listening
}

func TestNotesEndWithAPathThatFailsWhileBytesAreGivenBack(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p, taker := r.connectSlowly()
		data := testbed.Bytes(1, 100_000)
		r.write(p.ends[0], data)
		time.Sleep(time.Second)

		taker.hook.Store(new(p.conn(1).EndPathUnderLock))
		require.NoError(t, p.conn(1).Detach())
		require.Nil(t, taker.hook.Load())
		r.expect(plainSocket{taker}, data)
	})
}

func TestDetachWithoutAnAnchorSpoilsNoJoin(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p, _ := r.connectSlowly()
		r.write(p.ends[0], []byte("unread"))
		time.Sleep(time.Second)
		p.link.Kill(0, syscall.ETIMEDOUT)
		p.link.Kill(1, syscall.ETIMEDOUT)
		time.Sleep(time.Second)
		go p.keeper.Replace()
		time.Sleep(20 * time.Millisecond)
		for range 20 {
			require.ErrorIs(t, p.conn(1).Detach(), syscall.ECONNRESET)
			time.Sleep(time.Millisecond)
		}
		time.Sleep(time.Second)
		r.write(p.ends[0], []byte(" and more"))
		r.expect(p.ends[1], []byte("unread and more"))
	})
}
