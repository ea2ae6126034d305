package rsock_test

import (
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

func TestOnlyTheFirstTrueFailureVouchesForTheSendsBeforeIt(t *testing.T) {
	// The device reports on a short write and on the FIN after it. Success means no report.
	for name, c := range map[string]struct {
		data, fin ibv.Status
		delivered bool
	}{
		"FIN fails":      {ibv.StatusSuccess, ibv.StatusRetryExceeded, true},
		"FIN is flushed": {ibv.StatusSuccess, ibv.StatusFlushed, false},
		"both fail":      {ibv.StatusRetryExceeded, ibv.StatusRetryExceeded, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
				tp := w.tapClient()
				p := w.connect()
				w.server.Vanish()
				tp.hold()
				send(t, p.a, content(0, 10))
				require.NoError(t, p.a.CloseWrite())
				idle(time.Second)
				failed := tp.take()[:2]
				failed[0].Status, failed[1].Status = c.data, c.fin
				tp.deliver(slices.DeleteFunc(failed, func(wc ibv.Completion) bool { return wc.Status == ibv.StatusSuccess })...)
				err := p.a.Close()
				assert.Equal(t, c.delivered, err == nil, err)
			})
		})
	}
}

func TestCloseWaitsForAsLongAsDataKeepsArriving(t *testing.T) {
	simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
		tp := w.tapClient()
		p := w.connect()
		tp.hold()
		for range 5 {
			send(t, p.a, content(0, payload))
		}
		closed := start(p.a.Close)
		completions := tp.take()
		require.GreaterOrEqual(t, len(completions), 6)
		for _, wc := range completions {
			idle(900 * time.Millisecond)
			tp.deliver(wc)
		}
		require.NoError(t, <-closed)
	})
}

func TestWriteGivesBackABufferThatItWaitedForAndDidNotUse(t *testing.T) {
	simulate(t, scarce, func(t *testing.T, w *world) {
		tp := w.tapClient()
		p := w.connect()
		loan, err := w.connect().a.Borrow()
		require.NoError(t, err)
		w.holdBuffers(4)
		w.holdBuffers(3)
		idle(0)

		// The Write polls once as it begins to wait. Its turn comes, and then its deadline.
		tp.poll = func() {
			tp.poll = nil
			_, err := loan.Commit(0)
			idle(0)
			require.NoError(t, errors.Join(err, p.a.SetWriteDeadline(time.Now())))
		}
		for range 2 {
			_, err = p.a.Write(content(0, 5000))
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.Equal(t, 7*tightSegment, w.client.stats().SendPoolInUse)
		}
	})
}
