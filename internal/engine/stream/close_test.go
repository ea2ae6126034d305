package stream_test

import (
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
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

func TestWriteCloseExitLosesNothing(t *testing.T) {
	for seed := range uint64(40) {
		fabric := ibvtest.Config{IWARP: seed%2 == 0, MaxDelay: time.Millisecond, Seed: seed}
		simulate(t, setup{fabric: fabric}, func(t *testing.T, w *world) {
			p, data := w.connect(), content(0, 200_000)
			send(t, p.a, data)
			require.NoError(t, p.a.Close())
			w.client.Vanish()
			expect(t, p.b, data)
			require.ErrorIs(t, readError(p.b), io.EOF, "seed %d", seed)
		})
	}
}

func TestWriteFlushExitLosesNothing(t *testing.T) {
	for seed := range uint64(40) {
		fabric := ibvtest.Config{IWARP: seed%2 == 0, MaxDelay: time.Millisecond, Seed: seed}
		simulate(t, setup{fabric: fabric}, func(t *testing.T, w *world) {
			p, data := w.connect(), content(0, 200_000)
			send(t, p.a, data)
			engine(p.a).Flush(time.Second)
			w.client.Vanish()
			expect(t, p.b, data)
			require.ErrorIs(t, readError(p.b), io.EOF, "seed %d", seed)
		})
	}
}

// The program's other goroutines run until the process is gone.
func TestFlushLeavesTheProgramItsLoans(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p, data := w.connect(), content(0, 1000)
		send(t, p.a, data)
		lent, err := p.a.Borrow()
		require.NoError(t, err)
		engine(p.a).Flush(time.Second)
		expect(t, p.b, data)
		require.ErrorIs(t, readError(p.b), io.EOF)
		_, err = lent.Commit(1)
		require.ErrorIs(t, err, net.ErrClosed, "its memory has been taken back")
	})
}

func TestFlushGivesUpOnAStoppedPeer(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		p, began := w.connect(), time.Now()
		w.server.Pause()
		send(t, p.a, content(0, 10))
		engine(p.a).Flush(5 * time.Second)
		assert.InDelta(t, 5, time.Since(began).Seconds(), 0.5)
		w.server.Resume()
	})
}

func TestCloseOnIWARPCannotVouchForAStoppedPeer(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		p, began := w.connect(), time.Now()
		w.server.Pause()
		send(t, p.a, content(0, 10))
		requireFatal(t, p.a.Close(), syscall.ETIMEDOUT)
		// The send completes on this host. Seen during the wait, that earns one more look.
		assert.Contains(t, []time.Duration{time.Second, 1250 * time.Millisecond}, time.Since(began))

		idle(time.Minute)
		w.server.Resume()
		expect(t, p.b, content(0, 10))
		require.ErrorIs(t, readError(p.b), io.EOF)
	})
}

func TestCloseOutlastsAPauseOfItsOwnProcess(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		w.server.Inject(w.server.addr.Addr(), ibv.EventPortDown)
		send(t, p.a, content(0, 10))
		closed := start(p.a.Close)
		engine(p.a).Oversleep()
		idle(0)
		w.server.Inject(w.server.addr.Addr(), ibv.EventPortUp)
		require.NoError(t, <-closed)
		expect(t, p.b, content(0, 10))
	})
}

func TestPostRefusedByAnEndedQPIsAReset(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		p := w.connect()
		w.client.Pause()
		require.True(t, w.client.FailQP(addrPort(p.a.LocalAddr()), addrPort(p.a.RemoteAddr())))
		_, _ = p.a.Write([]byte("late"))
		w.client.Resume()
		requireFatal(t, readError(p.a), syscall.ECONNRESET)
		require.NotErrorIs(t, readError(p.a), syscall.ECONNABORTED)
	})
}

// On iWARP a probe completes on this host, so it is no sign of delivery.
func TestProbesDoNotProlongClose(t *testing.T) {
	for _, period := range []time.Duration{100 * time.Millisecond, 15 * time.Second} {
		s := setup{fabric: ibvtest.Config{IWARP: true}}
		s.conn.KeepAliveConfig = net.KeepAliveConfig{Enable: true, Idle: period, Interval: period}
		simulate(t, s, func(t *testing.T, w *world) {
			p := w.connect()
			w.server.Pause()
			send(t, p.a, content(0, 10))
			closed := start(p.a.Close)
			idle(2 * time.Second)
			require.Len(t, closed, 1, "Close still waits")
			requireFatal(t, <-closed, syscall.ETIMEDOUT)
			idle(30 * time.Second)
			assert.Empty(t, w.client.streams(), "probing every %v", period)
		})
	}
}

func TestCloseReportsAFailureThatEndsItsWait(t *testing.T) {
	for _, fault := range []ibv.EventType{ibv.EventDeviceRemoved, ibv.EventDeviceFatal, ibv.EventCQError} {
		for seed := range uint64(20) {
			fabric := ibvtest.Config{MaxDelay: time.Millisecond, RetryTimeout: time.Minute, Seed: seed}
			simulate(t, setup{fabric: fabric}, func(t *testing.T, w *world) {
				p := w.connect()
				w.server.Vanish()
				send(t, p.a, content(0, 10))
				closed := start(p.a.Close)
				idle(100 * time.Millisecond)
				w.client.Inject(w.client.addr.Addr(), fault)
				// A refused call or a flush can be seen before the device's event.
				assert.Contains(t, []syscall.Errno{syscall.ENETDOWN, syscall.ECONNABORTED},
					requireAs[syscall.Errno](t, <-closed), "%v, seed %d", fault, seed)
			})
		}
	}
}

func TestCloseReportsCoalescedBytesThatTheDeviceRefused(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		w.client.Pause()
		send(t, p.a, content(0, 2000))
		send(t, p.a, content(2000, 2000))
		w.client.FailCall(1)
		requireFatal(t, p.a.Close(), syscall.ECONNABORTED)
		w.client.Resume()
	})
}

func TestCloseWaitsAnewForFinAfterTheLastData(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		send(t, c, content(0, 10))
		closed := start(c.Close)
		idle(900 * time.Millisecond)
		r.send(wire.Header{Type: stream.MsgUpdate, Credits: 1}, nil)
		idle(600 * time.Millisecond)
		require.Empty(t, closed, "the data was confirmed under a second ago")
		r.send(wire.Header{Type: stream.MsgUpdate, Credits: 1}, nil)
		require.NoError(t, <-closed)
	})
}

func TestCloseTellsThisHostsFailureFromAReset(t *testing.T) {
	for _, status := range []ibv.Status{ibv.StatusFlushed, ibv.StatusLocalQPOperation} {
		for iWARP, want := range map[bool]error{false: syscall.ECONNABORTED, true: syscall.ECONNRESET} {
			simulate(t, setup{fabric: ibvtest.Config{IWARP: iWARP, RetryTimeout: time.Minute}}, func(t *testing.T, w *world) {
				p := w.connect()
				w.server.Vanish()
				send(t, p.a, content(0, 10))
				closed := start(p.a.Close)
				idle(0)
				engine(p.a).FailThenDisconnect(status)
				assert.ErrorIs(t, <-closed, want, "%v, iWARP %v", status, iWARP)
			})
		}
	}
}

func TestCloseOnIWARPReportsAFailureBeforeIt(t *testing.T) {
	for _, told := range []bool{false, true} {
		simulate(t, setup{fabric: ibvtest.Config{IWARP: true, RetryTimeout: time.Minute}}, func(t *testing.T, w *world) {
			p := w.connect()
			w.server.Vanish()
			send(t, p.a, content(0, 10))
			require.True(t, w.client.FailQP(addrPort(p.a.LocalAddr()), addrPort(p.a.RemoteAddr())))
			idle(0)
			if told {
				require.Error(t, readError(p.a))
				require.NoError(t, p.a.Close(), "the program knows")
			} else {
				requireFatal(t, p.a.Close(), syscall.ECONNRESET)
			}
		})
	}
}

// As when both ends of TLS send their closing alerts at once.
func TestCloseOnIWARPIsQuietAboutAPeerThatClosed(t *testing.T) {
	for seed := range uint64(100) {
		simulate(t, setup{fabric: ibvtest.Config{IWARP: true, MaxDelay: time.Millisecond, Seed: seed}}, func(t *testing.T, w *world) {
			p := w.connect()
			leave := func(c *rsock.Conn) <-chan error {
				return start(func() error {
					_, _ = c.Write(content(0, 10))
					return c.Close()
				})
			}
			first := leave(p.a)
			time.Sleep(time.Duration(seed) * 20 * time.Microsecond)
			require.NoError(t, errors.Join(<-leave(p.b), <-first), "seed %d", seed)
		})
	}
}

func TestIdleConnectionsToAStoppedPeerCloseAtOnce(t *testing.T) {
	// The peer has fewer receives than connections.
	simulate(t, patient.tight(8<<20), func(t *testing.T, w *world) {
		pairs, other := w.connectMany(200), w.link(w.client, w.node(w.stack))
		for _, p := range pairs {
			send(t, p.a, []byte("unanswered"))
			expect(t, p.b, []byte("unanswered"))
		}
		idle(time.Second)
		w.server.Pause()
		var waits []time.Duration
		for _, p := range pairs {
			began := time.Now()
			require.NoError(t, p.a.Close())
			waits = append(waits, time.Since(began))
		}
		assert.Equal(t, []time.Duration{0, 50 * time.Millisecond, time.Millisecond}, slices.Compact(waits))
		exchange(t, 10, other)

		idle(10 * time.Minute)
		w.server.Resume()
		for _, p := range pairs {
			require.Equal(t, io.EOF, readError(p.b))
		}

		idle(0)
		p, began := w.connect(), time.Now()
		w.server.Vanish()
		require.NoError(t, p.a.Close())
		assert.Equal(t, 50*time.Millisecond, time.Since(began), "the stall is forgotten")
	})
}

func TestClosedConnectionGivesUpOnAStoppedPeerInTheEnd(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{RetryTimeout: time.Hour}}, func(t *testing.T, w *world) {
		p := w.connect()
		w.server.Vanish()
		require.NoError(t, p.a.Close())
		idle(15 * time.Minute)
		assert.Empty(t, w.client.streams())
	})
}

func TestHandshakeOutlastsAPauseOfTheListener(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, err := w.rawDial(rawHello.Marshal())
		require.NoError(t, err)
		w.server.streams()[0].Oversleep()
		idle(0)
		r.send(wire.Header{Type: stream.MsgOpen}, nil)
		require.True(t, r.sendData([]byte("in time")))
		c, err := w.server.ln.AcceptConn()
		require.NoError(t, err)
		expect(t, c, []byte("in time"))
	})
}

func TestUpdatesThatWaitForAStoppedPeerLeaveDataConfirmed(t *testing.T) {
	simulate(t, patient, func(t *testing.T, w *world) {
		pairs := w.connectMany(200)
		for _, p := range pairs {
			send(t, p.b, content(0, firstWindow/2))
			idle(0)
			send(t, p.a, []byte("unanswered"))
		}
		idle(time.Minute)
		w.server.Pause()
		for _, p := range pairs {
			expect(t, p.a, content(0, firstWindow/2)) // which is worth an update
		}
		for _, p := range pairs {
			require.NoError(t, p.a.Close())
		}
	})
}

func TestResetOnIWARPStillVouchesForItsBytes(t *testing.T) {
	for vanished, want := range map[bool]error{false: nil, true: syscall.ETIMEDOUT} {
		simulate(t, setup{fabric: ibvtest.Config{IWARP: true, RetryTimeout: time.Minute}}, func(t *testing.T, w *world) {
			p := w.connect()
			send(t, p.b, []byte("unread"))
			idle(0)
			if vanished {
				w.server.Vanish()
			}
			send(t, p.a, []byte("response"))
			require.ErrorIs(t, p.a.Close(), want)
			if !vanished {
				expect(t, p.b, []byte("response"))
				requireAsOnTCP(t, readError(p.b), "read", syscall.ECONNRESET)
			}
		})
	}
}

func TestTheShortestWaitStillEnds(t *testing.T) {
	simulate(t, setup{conn: rsock.Config{HandshakeTimeout: 1}}, func(t *testing.T, w *world) {
		_, _ = w.rawDial(rawHello.Marshal())
		idle(time.Second)
		assert.Empty(t, w.server.streams())
	})
}
