package stream_test

import (
	"context"
	"io"
	"log/slog"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/rsock"
)

var (
	perQP   = setup{stack: rsock.StackConfig{NoSRQ: true}}
	qpError = ibv.Event{Type: ibv.EventQPError}
)

func TestDeviceFailureIsTheCauseBehindItsSymptoms(t *testing.T) {
	for name, symptom := range map[string]func(*world, *tap){
		"flushed receives": func(w *world, tp *tap) { require.NoError(w.t, tp.qp.Flush()) },
		"QP event":         func(_ *world, tp *tap) { tp.onQPEvent(qpError) },
		"failed send":      func(w *world, _ *tap) { w.server.Vanish() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, perQP, func(t *testing.T, w *world) {
				tp := &tap{disconnect: func() {
					time.Sleep(time.Millisecond) // or a verbs call could fail ahead of the event
					w.client.Inject(w.client.addr.Addr(), ibv.EventDeviceRemoved)
					time.Sleep(time.Millisecond)
				}}
				w.tapClient(tp)
				p := w.connect()
				symptom(w, tp)
				err := readError(p.a)
				requireFatal(t, err, syscall.ENETDOWN)
				assert.Equal(t, ibv.EventDeviceRemoved, requireAs[*ibv.EventError](t, err).Type)
			})
		})
	}
}

func TestQPErrorEventDoesNotHideTheCompletionThatSaysWhy(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		tp := new(tap)
		w.tapClient(tp)
		r, c, err := w.dialRaw(acceptWith(rawHello.Marshal()))
		require.NoError(t, err)
		w.client.Pause()
		r.sendData(make([]byte, segment))
		tp.onQPEvent(qpError)
		idle(0)
		require.ErrorContains(t, readError(c), "longer than the segment")
	})
}

func TestDisconnectOnIWARPExplainsAFlushButNotAQPError(t *testing.T) {
	for want, symptom := range map[ibv.EventType]func(*tap){
		ibv.EventDisconnected: func(tp *tap) { _ = tp.qp.Flush() },
		ibv.EventQPError:      func(tp *tap) { tp.onQPEvent(qpError) },
	} {
		simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
			tp := &tap{disconnect: func() { time.Sleep(time.Second) }}
			w.tapClient(tp)
			p := w.connect()
			symptom(tp)
			idle(0)
			require.NoError(t, p.b.SetLinger(0))
			require.NoError(t, p.b.Close())
			if want == ibv.EventDisconnected {
				requireAsOnTCP(t, readError(p.a), "read", syscall.ECONNRESET)
			} else {
				assert.Equal(t, want, requireAs[*ibv.EventError](t, readError(p.a)).Type)
			}
		})
	}
}

// On iWARP a refusal flushes the dialer's receives, and that can be seen first.
func TestDialReportsWhatFailedItsQP(t *testing.T) {
	for name, c := range map[string]struct {
		cause func(*world)
		want  error
	}{
		"refusal":     {func(*world) {}, wire.RefusedBacklog},
		"Stack.Close": {func(w *world) { go w.client.stack.Close() }, net.ErrClosed}, //nolint:errcheck // it is always nil
		"removal":     {func(w *world) { w.client.Inject(w.client.addr.Addr(), ibv.EventDeviceRemoved) }, syscall.ENETDOWN},
	} {
		for _, flush := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				simulate(t, perQP, func(t *testing.T, w *world) {
					tp := new(tap)
					tp.connect = func(ctx context.Context, _ ibv.ConnParams) error {
						if flush {
							require.NoError(t, tp.qp.Flush())
						} else {
							tp.onQPEvent(qpError)
						}
						idle(0)
						c.cause(w)
						select {
						case <-ctx.Done():
							return ctx.Err()
						case <-time.After(time.Second):
							return &ibv.RejectError{PrivateData: wire.RefusedBacklog.Marshal(stream.Versions)}
						}
					}
					w.tapClient(tp)
					_, err := w.dial(w.client, w.server.addr)
					require.ErrorIs(t, err, c.want)
				})
			})
		}
	}
}

// A logbook keeps each record's level, message and attributes by name.
type logbook struct {
	slog.Handler
	mu      sync.Mutex
	records []map[string]string
}

func keepLog(t *testing.T) *logbook {
	l := &logbook{Handler: slog.DiscardHandler}
	logging.Set(slog.New(l))
	t.Cleanup(func() { logging.Set(nil) })
	return l
}

func (*logbook) Enabled(context.Context, slog.Level) bool { return true }

func (l *logbook) Handle(_ context.Context, r slog.Record) error {
	record := map[string]string{"level": r.Level.String(), "msg": r.Message}
	for attr := range r.Attrs {
		record[attr.Key] = attr.Value.String()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.records = append(l.records, record)
	return nil
}

func (l *logbook) settled() []map[string]string {
	idle(0)
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.records
}

func TestFailedConnectionIsLoggedOnce(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		log := keepLog(t)
		r, c := w.rawOpen(rawHello)
		r.send(wire.Header{Type: 9}, nil)
		require.NoError(t, c.Close())
		assert.Equal(t, []map[string]string{{
			"level": "WARN", "msg": "connection failed", "transport": "rdma", "device": "sim0",
			"local": c.LocalAddr().String(), "remote": c.RemoteAddr().String(), "error": "protocol error: unknown message type 9",
		}}, log.settled())
	})
}

func TestRefusalIsLoggedByTheListenerOnly(t *testing.T) {
	s := setup{listen: rsock.ListenConfig{Admit: func(rsock.Request) bool { return false }}}
	simulate(t, s, func(t *testing.T, w *world) {
		log := keepLog(t)
		r, err := w.rawDial(futureHello)
		require.Error(t, err)
		_, err = w.dial(w.client, w.server.addr)
		require.Error(t, err)

		records := log.settled()
		require.Len(t, records, 2)
		assert.Equal(t, map[string]string{
			"level": "INFO", "msg": "request refused", "local": w.server.addr.String(), "remote": r.endpoint.LocalAddr().String(),
			"error": "no common protocol version: " + noCommonVersion,
		}, records[0])
		assert.Equal(t, wire.RefusedFilter.Error(), records[1]["error"])
	})
}

func TestOrdinaryEndsAreNotLogged(t *testing.T) {
	simulate(t, perQP, func(t *testing.T, w *world) {
		log, tp := keepLog(t), new(tap)
		w.tapClient(tp)
		closed, reset, flushed := w.connect(), w.connect(), w.connect()
		require.NoError(t, closed.a.Close())
		require.NoError(t, reset.a.SetLinger(0))
		require.NoError(t, reset.a.Close())

		// On iWARP the peer's disconnect flushes the QP, ahead of its event.
		require.NoError(t, flushed.b.CloseWrite())
		require.Equal(t, io.EOF, readError(flushed.a))
		require.NoError(t, tp.qp.Flush())
		idle(0)

		w.connect()
		require.NoError(t, w.server.stack.Close())
		assert.Empty(t, log.settled())
	})
}
