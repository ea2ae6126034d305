package stream_test

import (
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stack"
)

func TestLargeReadsCopyWithoutTheLock(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2)))
	p := newLiveWorld(t).connect()
	var seen, stop atomic.Bool
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		for !stop.Load() && !seen.Load() {
			seen.Store(engine(p.b).CopyingUnlocked())
		}
	}()
	for began := time.Now(); !seen.Load() && time.Since(began) < time.Minute; {
		send(t, p.a, content(0, firstWindow/2))
		expect(t, p.b, content(0, firstWindow/2))
	}
	stop.Store(true)
	<-watched
	assert.True(t, seen.Load())
}

func TestStatsAsksTheDeviceWithoutTheLock(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		tp := new(tap)
		w.tapClient(tp)
		p, queries := w.connect(), 0
		tp.query = func() {
			queries++
			assert.False(t, engine(p.a).Locked())
		}
		p.a.Stats()
		require.Equal(t, 1, queries)
	})
}

func TestConnectionHasItsTagFromTheStart(t *testing.T) {
	simulate(t, perQP, func(t *testing.T, w *world) {
		var tags []string
		w.tapClient(&tap{allocMR: func() error {
			for _, c := range w.client.streams() {
				tags = append(tags, string(c.Tag()))
			}
			return nil
		}})
		_, err := w.client.engine().Dial(t.Context(), w.server.addr, stack.DialConfig{Tag: []byte("tag")})
		require.NoError(t, err)
		assert.Equal(t, []string{"tag"}, slices.Compact(tags))
	})
}
