package stream_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

func TestWriteAtOnceDoesNotPassCoalescedBytes(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		w.tapClient(new(tap)).direct = true
		p := w.connect()
		w.client.Pause()
		send(t, p.a, content(0, 2000)) // signaled, so the next waits behind it
		send(t, p.a, content(2000, 10))

		var free atomic.Pointer[stream.Stream]
		free.Store(engine(p.a))
		sent, _ := engine(p.a).WriteAtOnce(content(2010, 10), &free)
		require.False(t, sent)
		w.client.Resume()
		expect(t, p.b, content(0, 2010))
	})
}
