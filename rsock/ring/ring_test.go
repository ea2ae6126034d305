package ring_test

import (
	"errors"
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/rsock/ring"
)

// TestMain fixes the seed, which -rapid.seed overrides.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	leakcheck.Main(m)
}

type request struct {
	id    ring.ID
	value int
}

// A model is a ring beside the slice that it must behave as.
type model struct {
	ring     ring.Ring[int]
	queue    []request
	next     ring.ID
	capacity int
}

func (m *model) allocate(t *rapid.T) {
	for range rapid.IntRange(1, 6).Draw(t, "count") {
		value := rapid.IntRange(1, 1000).Draw(t, "value")
		id, ok := m.ring.Allocate(value)
		require.Equal(t, len(m.queue) < m.capacity, ok)
		if ok {
			require.Equal(t, m.next, id)
			m.queue, m.next = append(m.queue, request{id, value}), id+1
		}
	}
}

func (m *model) undo(t *rapid.T) {
	value, ok := m.ring.Undo()
	require.Equal(t, len(m.queue) > 0, ok)
	if last := len(m.queue) - 1; ok {
		require.Equal(t, m.queue[last].value, value)
		m.queue, m.next = m.queue[:last], m.next-1
	}
}

func (m *model) free(t *rapid.T) {
	value, ok := m.ring.Free()
	require.Equal(t, len(m.queue) > 0, ok)
	if ok {
		require.Equal(t, m.queue[0].value, value)
		m.queue = m.queue[1:]
	}
}

func (m *model) complete(t *rapid.T) {
	id := m.next - ring.ID(rapid.IntRange(-2, 12).Draw(t, "back"))
	n := m.ring.Completed(id)
	require.Equal(t, 1+slices.IndexFunc(m.queue, func(r request) bool { return r.id == id }), n)
	require.Zero(t, m.ring.Completed(id+1<<31))
	for range n {
		m.free(t)
	}
}

func (m *model) resize(t *rapid.T) {
	capacity := rapid.SampledFrom([]int{-1, 0, 1, 3, 4, 7, 9, 1<<30 + 1}).Draw(t, "capacity")
	ok := m.ring.Resize(capacity)
	require.Equal(t, len(m.queue) == 0 && capacity >= 0 && capacity <= 1<<30, ok)
	if ok {
		m.capacity = capacity
	}
}

func (m *model) check(t *rapid.T) {
	free := m.capacity - len(m.queue)
	require.Equal(t, []int{len(m.queue), m.capacity}, []int{m.ring.Len(), m.ring.Cap()})
	require.True(t, m.ring.Low(free))
	require.False(t, m.ring.Low(free-1))
	id, value, ok := m.ring.Oldest()
	require.Equal(t, len(m.queue) > 0, ok)
	if ok {
		require.Equal(t, m.queue[0], request{id, value})
	}
	kept := slices.DeleteFunc(slices.Clone(m.ring.Slots()), func(v int) bool { return v == 0 })
	require.Len(t, kept, len(m.queue), "the ring keeps nothing alive that has left it")
}

func TestRingIsAQueueWhoseIDsWrapAround(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{capacity: rapid.IntRange(0, 9).Draw(t, "capacity")}
		m.next = rapid.SampledFrom([]ring.ID{0, 1 << 31}).Draw(t, "wrap") - ring.ID(rapid.IntRange(0, 12).Draw(t, "before"))
		m.ring.StartAt(m.next)
		require.True(t, m.ring.Resize(m.capacity))
		t.Repeat(map[string]func(*rapid.T){
			"allocate": m.allocate, "undo": m.undo, "free": m.free, "complete": m.complete, "resize": m.resize, "": m.check,
		})
	})
}

func TestZeroRingIsEmptyAndFull(t *testing.T) {
	var r ring.Ring[int]
	_, allocated := r.Allocate(1)
	_, freed := r.Free()
	require.False(t, allocated || freed)
	require.Zero(t, r.Completed(0))
}
