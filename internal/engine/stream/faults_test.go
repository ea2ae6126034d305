package stream_test

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// retries is about what the default AckTimeout comes to on an adapter.
const retries = 7 * time.Second

var patient = setup{fabric: ibvtest.Config{RetryTimeout: retries}}

func TestKeepAliveNoticesAVanishedHost(t *testing.T) {
	for name, c := range map[string]struct {
		conn rsock.Config
		idle time.Duration
	}{
		"default":         {idle: 15 * time.Second},
		"KeepAlive":       {rsock.Config{KeepAlive: time.Minute}, time.Minute},
		"KeepAliveConfig": {rsock.Config{KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: time.Second}}, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			onBothQueues(t, setup{fabric: patient.fabric, conn: c.conn}, func(t *testing.T, w *world) {
				p, neighbour := w.connect(), w.link(w.client, w.node(w.stack))
				exchange(t, 10, p)
				w.server.Vanish()
				began := time.Now()
				err := readError(p.a)
				requireFatal(t, err, syscall.ETIMEDOUT)
				assert.Equal(t, ibv.StatusRetryExceeded, requireAs[*ibv.StatusError](t, err).Status)
				assert.GreaterOrEqual(t, time.Since(began), c.idle+retries)
				assert.LessOrEqual(t, time.Since(began), c.idle*5/4+retries)
				exchange(t, 10, neighbour)
			})
		})
	}
}

func TestKeepAliveProbesOnlyAQuietPeerAndOnlyWhenOn(t *testing.T) {
	simulate(t, patient, func(t *testing.T, w *world) {
		p := w.connect()
		for range 20 {
			idle(10 * time.Second)
			exchange(t, 1, p)
		}
		require.NoError(t, p.a.SetKeepAlive(false))
		w.server.Vanish()
		read := startRead(p.a)
		idle(time.Hour)
		assert.Empty(t, read)
		assert.Zero(t, p.a.Stats().Probes)

		require.NoError(t, p.a.SetKeepAlive(true))
		requireFatal(t, <-read, syscall.ETIMEDOUT)
	})
}

func TestPausedPeerIsNotDeadAndLosesNothing(t *testing.T) {
	onBothQueues(t, patient, func(t *testing.T, w *world) {
		// Together they have more credits than an SRQ has receives.
		quiet, busy := w.connect(), w.connectMany(16)
		w.server.Pause()
		var writes []<-chan error
		for i, p := range busy {
			writes = append(writes, startWrite(p.a, content(i, 2*firstWindow)))
		}
		idle(10 * time.Minute)
		assert.Positive(t, quiet.a.Stats().Probes)
		w.server.Resume()
		for i, p := range busy {
			expect(t, p.b, content(i, 2*firstWindow))
			require.NoError(t, <-writes[i])
		}
		exchange(t, 10, quiet)
	})
}

func TestCloseDoesNotWaitForAPausedPeer(t *testing.T) {
	onBothQueues(t, patient, func(t *testing.T, w *world) {
		p := w.connect()
		w.server.Pause()
		send(t, p.a, content(0, firstWindow))
		began := time.Now()
		require.NoError(t, p.a.Close())
		assert.Zero(t, time.Since(began))
		idle(10 * time.Minute)
		w.server.Resume()
		expect(t, p.b, content(0, firstWindow))
		assert.Equal(t, io.EOF, readError(p.b))
	})
}

func TestCloseAgainstDeadPeer(t *testing.T) {
	for name, c := range map[string]struct {
		retries, wait time.Duration
		linger, bytes int
		want          error
	}{
		"nothing written":       {retries, 50 * time.Millisecond, -1, 0, nil},
		"inline bytes":          {retries, time.Second, -1, 10, syscall.ETIMEDOUT},
		"segments":              {retries, time.Second, -1, 100_000, syscall.ETIMEDOUT},
		"endless retries":       {time.Hour, time.Second, -1, 10, syscall.ETIMEDOUT},
		"retries run out first": {time.Second / 2, time.Second / 2, -1, 10, syscall.ETIMEDOUT},
		"linger 3":              {retries, 3 * time.Second, 3, 10, syscall.ETIMEDOUT},
		"linger 0":              {retries, 0, 0, 10, nil},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{fabric: ibvtest.Config{RetryTimeout: c.retries}}, func(t *testing.T, w *world) {
				p := w.connect()
				w.server.Vanish()
				send(t, p.a, content(0, c.bytes))
				require.NoError(t, p.a.SetLinger(c.linger))
				began := time.Now()
				require.ErrorIs(t, p.a.Close(), c.want)
				assert.Equal(t, c.wait, time.Since(began))
				idle(time.Minute)
				assert.Zero(t, w.client.Counters().PinnedBytes, "the connection and its device are released")
			})
		})
	}
}

func TestCloseBlamesADeadPeerOnlyForUnconfirmedBytes(t *testing.T) {
	for name, c := range map[string]struct {
		retries        time.Duration
		answered, more bool
		want           error
	}{
		"an answer confirms them":    {retries, true, false, nil},
		"so does the failure of FIN": {time.Second / 2, false, false, nil},
		"nothing does in time":       {retries, false, false, syscall.ETIMEDOUT},
		"more follow the answer":     {retries, true, true, syscall.ETIMEDOUT},
		"more follow, and they fail": {time.Second / 2, true, true, syscall.ETIMEDOUT},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{fabric: ibvtest.Config{RetryTimeout: c.retries}}, func(t *testing.T, w *world) {
				p := w.connect()
				send(t, p.a, content(0, 10))
				expect(t, p.b, content(0, 10))
				if c.answered {
					send(t, p.b, content(1, 10))
					expect(t, p.a, content(1, 10))
				}
				require.Zero(t, w.client.Counters().SignaledSends)
				w.server.Vanish()
				if c.more {
					send(t, p.a, content(0, 10))
				}
				require.ErrorIs(t, p.a.Close(), c.want)
			})
		})
	}
}

func TestEventEndsConnectionsAndTheListenerSurvives(t *testing.T) {
	for event, errno := range map[ibv.EventType]syscall.Errno{
		ibv.EventQPError:       syscall.ECONNRESET,
		ibv.EventCQError:       syscall.ECONNABORTED,
		ibv.EventSRQError:      syscall.ECONNABORTED,
		ibv.EventPortDown:      syscall.ENETDOWN,
		ibv.EventDeviceFatal:   syscall.ENETDOWN,
		ibv.EventDeviceRemoved: syscall.ENETDOWN,
		ibv.EventAddrChange:    syscall.ENETRESET,
	} {
		t.Run(event.String(), func(t *testing.T) {
			onBothQueues(t, patient, func(t *testing.T, w *world) {
				if event == ibv.EventSRQError && w.stack.NoSRQ {
					t.Skip("no SRQ to fail")
				}
				// With no probes and a paused peer, only the event can end the server's side.
				blocked, unread := w.connect(), w.connect()
				require.NoError(t, errors.Join(blocked.b.SetKeepAlive(false), unread.b.SetKeepAlive(false)))
				send(t, unread.a, content(0, 100_000))
				read := startRead(blocked.b)
				ip := w.server.addr.Addr()
				w.client.Pause()
				w.server.Inject(ip, event)

				requireCause(t, w, <-read, event, errno)
				idle(time.Minute)
				assert.Zero(t, w.server.Counters().PinnedBytes, "open connections hold nothing of the device")
				expect(t, unread.b, content(0, 100_000))
				requireCause(t, w, readError(unread.b), event, errno)
				requireCause(t, w, <-startWrite(unread.b, []byte("x")), event, errno)
				w.client.Resume()
				require.NotErrorIs(t, readError(blocked.a), io.EOF)

				w.server.RestoreDevice(ip)
				w.server.Inject(ip, ibv.EventPortUp)
				exchange(t, 100_000, w.connect())
				exchange(t, 100_000, w.link(w.server, w.client))
			})
		})
	}
}

func requireCause(t *testing.T, w *world, err error, event ibv.EventType, errno syscall.Errno) {
	t.Helper()
	// Some faults have other symptoms, and nothing orders those behind the event.
	flushes := w.stack.NoSRQ && (event == ibv.EventQPError || event == ibv.EventDeviceFatal)
	if status, ok := errors.AsType[*ibv.StatusError](err); ok && flushes {
		require.Equal(t, ibv.StatusFlushed, status.Status)
		return
	}
	got := requireAs[*ibv.EventError](t, err).Type
	if event == ibv.EventSRQError && got == ibv.EventQPError || event == ibv.EventDeviceFatal && flushes && got == ibv.EventCQError {
		return
	}
	require.Equal(t, event, got, err)
	requireFatal(t, err, errno)
}

func TestDialWorksAtOnceAfterAQueueError(t *testing.T) {
	for _, event := range []ibv.EventType{ibv.EventCQError, ibv.EventSRQError} {
		simulate(t, setup{}, func(t *testing.T, w *world) {
			p := w.connect()
			w.client.Inject(w.client.addr.Addr(), event)
			idle(0)
			require.Error(t, readError(p.a))
			exchange(t, 100_000, w.connect())
		})
	}
}

func TestOneFailedQPSparesItsNeighbours(t *testing.T) {
	onBothQueues(t, fixedWindow, func(t *testing.T, w *world) {
		p, neighbour := w.connect(), w.connect()
		written := startWrite(p.a, content(0, 2*firstWindow))
		require.True(t, w.client.FailQP(addrPort(p.a.LocalAddr()), addrPort(p.a.RemoteAddr())))
		requireFatal(t, <-written, syscall.ECONNRESET)
		expect(t, p.b, content(0, firstWindow))
		requireFatal(t, readError(p.b), syscall.ECONNRESET)
		exchange(t, 1<<20, neighbour)
	})
}

func TestBriefOutageLosesNothing(t *testing.T) {
	onBothQueues(t, patient, func(t *testing.T, w *world) {
		p, ip := w.connect(), w.client.addr.Addr()
		w.client.Inject(ip, ibv.EventPortDown)
		time.AfterFunc(retries/2, func() { w.client.Inject(ip, ibv.EventPortUp) })
		exchange(t, 1<<20, p)
		idle(time.Minute)
		exchange(t, 10, p)
	})
}
