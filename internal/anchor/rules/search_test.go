package rules

import (
	"bytes"
	"flag"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var deep = flag.Bool("deep", false, "search larger worlds, which takes minutes")

// A search visits every world that the events can lead to.
type search struct {
	limits
	// seen holds two hashes of each world's key, so that a collision is out of the question.
	seen  map[[2]uint64]struct{}
	seeds [2]maphash.Seed
	key   []byte
	trail []string
	// outcomes counts the worlds at rest by what became of the reader.
	outcomes map[fate]int
	// happened counts each event.
	happened map[string]int
}

func (s *search) visit(w *world) {
	s.key = w.appendKey(s.key[:0])
	hash := [2]uint64{maphash.Bytes(s.seeds[0], s.key), maphash.Bytes(s.seeds[1], s.key)}
	if _, seen := s.seen[hash]; seen {
		return
	}
	s.seen[hash] = struct{}{}
	own, atRest := slices.Clone(s.key), true
	for _, e := range events {
		next := w.clone()
		s.trail = append(s.trail, e.name)
		if e.happen(next, s.limits) && !bytes.Equal(own, next.appendKey(s.key[:0])) {
			atRest = atRest && !e.fair
			s.happened[e.name]++
			s.visit(next)
		}
		s.trail = s.trail[:len(s.trail)-1]
	}
	if atRest {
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
	s.visit(&world{sender: NewSender(s.keeps), cutOff: true})
}

func TestEveryInterleavingGivesAnExactPrefixAndATrueEnd(t *testing.T) {
	worlds := []limits{
		{size: 2, paths: 1, silences: 1, anchorFails: true, readerLeaves: true},
		{size: 2, paths: 2, anchorFails: true},
	}
	if *deep {
		worlds = []limits{
			{size: 3, paths: 2, silences: 1, anchorFails: true, readerLeaves: true},
			{size: 3, paths: 1, silences: 2, anchorFails: true},
			{size: 4, paths: 1, silences: 1, anchorFails: true},
		}
	} else if testing.Short() {
		worlds = worlds[:1]
	}
	happened := map[string]int{}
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
	for _, e := range events {
		require.Positive(t, happened[e.name], "%s: never happened", e.name)
	}
}
