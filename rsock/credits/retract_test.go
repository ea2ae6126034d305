package credits_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/rsock/credits"
)

// A note is a message of the retraction model: a limit or a count of bytes, and
// the flag that asks for a retraction or answers one.
type note struct {
	value uint64
	flag  bool
}

// A lane holds the notes that are on their way, in order.
type lane struct {
	notes [3]note
	n     int
}

func (l *lane) full() bool { return l.n == len(l.notes) }

func (l *lane) put(n note) {
	l.notes[l.n] = n
	l.n++
}

func (l *lane) take() note {
	first := l.notes[0]
	l.notes, l.n = [3]note{l.notes[1], l.notes[2]}, l.n-1
	return first
}

// A retraction is one direction of a stream whose window changes at will.
type retraction struct {
	send                       credits.SendWindow
	recv                       credits.RecvWindow
	data, limits               lane
	sent                       int
	asking, retracting, answer bool
}

// TestRetractionInEveryOrder runs a peer that answers, and one that does not
// know the flag. Neither is ever blamed, and the first ends up agreeing.
func TestRetractionInEveryOrder(t *testing.T) {
	const total, largest = 7, 4
	for _, answers := range []bool{true, false} {
		seen, pending := map[retraction]bool{}, []retraction{{}}
		for len(pending) > 0 {
			from := pending[len(pending)-1]
			pending = pending[:len(pending)-1]
			step := func(possible bool, do func(*retraction)) {
				if s := from; possible {
					if do(&s); !seen[s] {
						seen[s], pending = true, append(pending, s)
					}
				}
			}
			for _, size := range []int{1, largest} {
				step(!from.limits.full(), func(s *retraction) {
					s.limits.put(note{s.recv.Advertise(size), s.asking})
					s.asking = false
				})
			}
			step(!from.retracting, func(s *retraction) {
				s.retracting = s.recv.Retract(1)
				s.asking = s.retracting
			})
			step(from.recv.Unread() > 0, func(s *retraction) { s.recv.Consumed(1) })
			step(from.limits.n > 0, func(s *retraction) {
				n := s.limits.take()
				require.NoError(t, s.send.Extend(n.value))
				if n.flag && answers {
					s.send.Retract(n.value)
					s.answer = true
				}
			})
			for n := range min(from.send.Room(), total-from.sent, 2) + 1 {
				step(!from.data.full() && (n > 0 || from.answer), func(s *retraction) {
					s.send.Spend(n)
					s.data.put(note{uint64(n), s.answer})
					s.sent, s.answer = s.sent+n, false
				})
			}
			step(from.data.n > 0, func(s *retraction) {
				n := s.data.take()
				require.NoError(t, s.recv.Arrived(int(n.value)))
				if n.flag {
					s.recv.Settle()
					s.retracting = false
				}
			})

			sound := from.send.Room() <= from.recv.Expected() && from.recv.Unread()+from.recv.Expected() <= largest
			if quiet := from.data.n+from.limits.n == 0; quiet && !from.retracting {
				sound = sound && from.send.Room() == from.recv.Promised() && from.recv.Promised() == from.recv.Expected()
			}
			require.True(t, sound, "%+v", from)
		}
		t.Log(len(seen), "states")
	}
}
