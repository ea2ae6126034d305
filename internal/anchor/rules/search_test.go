package rules

import (
	"flag"
	"fmt"
	"hash/maphash"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var deep = flag.Bool("deep", false, "search larger worlds, which takes minutes and gigabytes")

// A search visits every world that the events can lead to.
type search struct {
	limits
	// seen holds two hashes of each world's key, so that a collision is out of the question.
	seen  map[[2]uint64]struct{}
	seeds [2]maphash.Seed
	key   []byte
	// trail is the events so far, and scratch a world for each depth.
	trail   []string
	scratch []*world
	// outcomes counts the worlds at rest by what became of the reader.
	outcomes map[fate]int
	// happened counts each event.
	happened []int
}

func (s *search) hash(w *world) [2]uint64 {
	w.forget()
	s.key = w.appendKey(s.key[:0])
	return [2]uint64{maphash.Bytes(s.seeds[0], s.key), maphash.Bytes(s.seeds[1], s.key)}
}

func (s *search) visit(w *world, own [2]uint64) {
	s.seen[own] = struct{}{}
	depth := len(s.trail)
	if depth == len(s.scratch) {
		s.scratch = append(s.scratch, new(world))
	}
	next, atRest := s.scratch[depth], true
	for i, e := range events {
		next.copyFrom(w)
		if s.trail = append(s.trail[:depth], e.name); !e.happen(next, s.limits) {
			continue
		}
		hash := s.hash(next)
		if hash == own {
			continue
		}
		atRest = atRest && !e.fair
		s.happened[i]++
		if _, seen := s.seen[hash]; !seen {
			s.visit(next, hash)
		}
	}
	if s.trail = s.trail[:depth]; atRest {
		w.checkAtRest(s.limits)
		s.outcomes[w.reader]++
	}
}

func (s *search) run(t *testing.T) {
	defer func() {
		switch failure := recover().(type) {
		case nil:
		case violation:
			t.Fatalf("%s, after:\n%s", failure, strings.Join(s.trail, "\n"))
		default:
			panic(failure)
		}
	}()
	start := &world{sender: NewSender(s.keeps), cutOff: true}
	s.visit(start, s.hash(start))
}

func TestEveryInterleavingGivesAnExactPrefixAndATrueEnd(t *testing.T) {
	worlds := []limits{
		{size: 1, paths: 1, silences: 1, anchorFails: true, readerLeaves: true},
		{size: 2, paths: 1, anchorFails: true, readerLeaves: true},
	}
	if !testing.Short() {
		worlds = append(worlds,
			limits{size: 3, paths: 2},
			limits{size: 2, paths: 1, silences: 1, anchorFails: true, readerLeaves: true})
	}
	if *deep {
		worlds = append(worlds,
			limits{size: 2, paths: 2, anchorFails: true, readerLeaves: true},
			limits{size: 4, paths: 1, anchorFails: true, readerLeaves: true},
			limits{size: 3, paths: 2, anchorFails: true, readerLeaves: true},
			limits{size: 3, paths: 1, silences: 1, anchorFails: true, readerLeaves: true})
	}
	happened := make([]int, len(events))
	for _, l := range worlds {
		for _, l.keeps = range []bool{true, false} {
			t.Run(fmt.Sprintf("%+v", l), func(t *testing.T) {
				s := &search{
					limits: l, seen: map[[2]uint64]struct{}{}, seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
					outcomes: map[fate]int{}, happened: happened,
				}
				s.run(t)
				t.Logf("%d states", len(s.seen))
				assert.Positive(t, s.outcomes[finished], "streams that end whole")
				assert.Positive(t, s.outcomes[failed], "streams that break")
			})
		}
	}
	for i, e := range events {
		require.Positive(t, happened[i], "%s: never happened", e.name)
	}
}
