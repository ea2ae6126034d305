package beacon

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/rsock"
)

const patience = time.Minute

func TestMain(m *testing.M) { leakcheck.Main(m) }

func lit(t *testing.T, conns iter.Seq[Conn]) *Beacon {
	b := New(conns)
	b.Use(1)
	require.NotNil(t, b.lit)
	t.Cleanup(func() { b.Use(-b.users) })
	return b
}

func ask(t *testing.T, board uintptr, patience time.Duration) (Answer, error) {
	folder, err := os.Open("/proc/self/fd")
	if err != nil {
		return Answer{}, err
	}
	defer folder.Close()
	return Ask(t.Context(), folder, fmt.Sprint(board), patience)
}

func TestABeaconHoldsNothingWithoutUsers(t *testing.T) {
	before := leakcheck.Take()
	b := New(slices.Values([]Conn{{Reason: "one"}}))
	for range 2 {
		b.Use(2)
		b.Use(-1)
		assert.EqualValues(t, descriptors, ration.Descriptors.Used())
		answer, err := ask(t, b.lit.board.Fd(), patience)
		require.NoError(t, err)
		assert.Equal(t, []Conn{{Reason: "one"}}, answer.Conns)
		b.Use(-1)
		assert.Zero(t, ration.Descriptors.Used())
		require.NoError(t, before.Restored())
	}
}

func TestABeaconWaitsForDescriptors(t *testing.T) {
	leakcheck.Check(t)
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max}))
	defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	var taken []int
	for fd, err := unix.Dup(1); err == nil; fd, err = unix.Dup(1) {
		taken = append(taken, fd)
	}
	b := New(slices.Values([]Conn{}))
	for free, fd := range taken {
		b.Use(1)
		assert.Equal(t, free >= descriptors, b.lit != nil, free)
		require.NoError(t, unix.Close(fd))
	}
	b.Use(-len(taken))
	assert.Zero(t, ration.Descriptors.Used())
}

func TestWatchersAtOnceGetWholeAnswers(t *testing.T) {
	var answers atomic.Uint64
	board := lit(t, func(yield func(Conn) bool) {
		serial := answers.Add(1)
		for range 100 + serial%7 {
			yield(Conn{ConnStats: rsock.ConnStats{Moves: serial}})
		}
	}).lit.board.Fd()
	var watchers sync.WaitGroup
	for range 4 {
		watchers.Go(func() {
			var last uint64
			for range 20 {
				answer, err := ask(t, board, patience)
				if !assert.NoError(t, err) {
					return
				}
				serial := answer.Conns[0].Moves
				assert.Greater(t, serial, last)
				assert.Len(t, answer.Conns, int(100+serial%7))
				assert.Len(t, slices.Compact(answer.Conns), 1)
				last = serial
			}
		})
	}
	watchers.Wait()
}

func TestAStalledWatcherHoldsOneAnswerAndNobodyUp(t *testing.T) {
	p := lit(t, slices.Values([]Conn{{}})).lit
	size := func() int64 {
		info, _ := p.board.Stat()
		return info.Size()
	}
	var stalled *os.File
	var err error
	require.NoError(t, p.bell.Raw.Control(func(fd uintptr) { stalled, err = os.OpenFile(fmt.Sprint("/proc/self/fd/", fd), os.O_WRONLY, 0) }))
	require.NoError(t, err)
	_, err = stalled.Write(make([]byte, 64<<10))
	require.NoError(t, err)
	answer, err := ask(t, p.board.Fd(), patience)
	require.NoError(t, err)
	assert.Len(t, answer.Conns, 1)
	assert.Less(t, size(), int64(1<<10))

	require.NoError(t, stalled.Close())
	assert.Eventually(t, func() bool { return size() == 0 }, patience, time.Millisecond)
}

func TestAskEndsWithoutAnAnswer(t *testing.T) {
	asked, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	b := lit(t, func(func(Conn) bool) { close(asked); <-release })
	board := b.lit.board.Fd()
	_, err := ask(t, board, time.Millisecond)
	assert.EqualError(t, err, "it did not answer in 1ms")

	<-asked
	var closing sync.WaitGroup
	defer closing.Wait()
	closing.Go(func() { b.Use(-1) })
	_, err = ask(t, board, patience)
	assert.ErrorIs(t, err, ErrGone)
}

func TestAskRingsOnlyABellOfItsVersion(t *testing.T) {
	var pipe [2]int
	require.NoError(t, unix.Pipe2(pipe[:], unix.O_NONBLOCK))
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	var stat unix.Stat_t
	require.NoError(t, unix.Fstat(pipe[0], &stat))
	for itsVersion, want := range map[int]error{version: ErrGone, version + 1: errVersion} {
		board, err := memoryFile(fmt.Sprintf(boardName, itsVersion, pipe[0], stat.Ino))
		require.NoError(t, err)
		_, err = ask(t, uintptr(board), patience)
		assert.ErrorIs(t, err, want)
		require.NoError(t, unix.Close(board))
	}
	_, err := unix.Read(pipe[0], make([]byte, 1))
	assert.ErrorIs(t, err, unix.EAGAIN)
}

func TestAnswersAreBounded(t *testing.T) {
	_, err := read(nil, heading{Serial: 1, Length: maxAnswer + 1})
	assert.ErrorIs(t, err, errMalformed)
	for _, body := range []string{"{", "[]", strings.Repeat("{}", maxConns+1)} {
		_, err = decode([]byte(body))
		assert.ErrorIs(t, err, errMalformed)
	}
}

// A write past that limit draws SIGXFSZ, which kills a C program that has rnet in a library.
func TestAnAnswerKeepsWithinTheLimitOnFileSize(t *testing.T) {
	const conns = 10
	board := lit(t, slices.Values(make([]Conn, conns))).lit.board.Fd()
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 2048, Max: limit.Max}))
	answer, err := ask(t, board, patience)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
	require.NoError(t, err)
	assert.NotEmpty(t, answer.Conns)
	assert.Positive(t, answer.Omitted)
	assert.Equal(t, conns, len(answer.Conns)+answer.Omitted)
}

func TestAMarkStaysWithItsSocket(t *testing.T) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer unix.Close(socket)
	markOf := func() (Mark, bool) {
		var stat unix.Stat_t
		require.NoError(t, unix.Stat("/proc/self/fd/"+strconv.Itoa(socket), &stat))
		return MarkOf(&stat)
	}
	_, marked := markOf()
	assert.False(t, marked)
	for _, want := range []Mark{{"no_route", 1}, {}, {"zzzzzzzzzzz", NoteOf(1<<64 - 1)}} {
		want.Put(socket)
		got, marked := markOf()
		assert.True(t, marked)
		assert.Equal(t, want, got)
	}
	other, marked := MarkOf(&unix.Stat_t{Mode: unix.S_IFSOCK | fallbackMode, Atim: unix.Timespec{Sec: version + 1, Nsec: 5}})
	assert.True(t, marked)
	assert.Zero(t, other)
}

func TestANewSocketInheritsNoMark(t *testing.T) {
	for range 5000 {
		socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
		require.NoError(t, err)
		var stat unix.Stat_t
		require.NoError(t, unix.Fstat(socket, &stat))
		Mark{"refused", 1}.Put(socket)
		require.NoError(t, unix.Close(socket))
		_, marked := MarkOf(&stat)
		require.False(t, marked)
	}
}

// ownNotes erases a test's notes after it.
func ownNotes(t *testing.T) func() map[NoteID]string {
	t.Cleanup(func() {
		for _, s := range shelves.byReason {
			for _, n := range s.notes {
				n.erase()
			}
		}
		clear(shelves.byReason)
	})
	return func() map[NoteID]string {
		maps, err := os.Open("/proc/self/maps")
		require.NoError(t, err)
		defer maps.Close()
		return ReadNotes(maps)
	}
}

func TestNotesKeepTheirWords(t *testing.T) {
	notes := ownNotes(t)
	want := map[NoteID]string{1: "a: /b c\n (deleted)", 2: strings.Repeat("€ ", 150), NoteOf(1<<64 - 1): strings.Repeat("x", MaxText)}
	for id, text := range want {
		Mark{"failed", id}.Explain(errors.New(text))
	}
	Mark{"failed", 3}.Explain(errors.New(strings.Repeat("y", 2*MaxText)))
	want[3] = strings.Repeat("y", MaxText-3) + "..."
	assert.Equal(t, want, notes())
}

func TestWordsThatKeepChangingAreBounded(t *testing.T) {
	notes := ownNotes(t)
	Mark{"denied", 1}.Explain(errors.New("rare"))
	for id := range NoteID(10 * notesForReason) {
		Mark{"refused", 2}.Explain(errors.New("common"))
		Mark{"refused", 3 + id}.Explain(fmt.Errorf("address %d", id))
	}
	got := notes()
	assert.Len(t, got, 1+notesForReason)
	assert.Subset(t, got, map[NoteID]string{1: "rare", 2: "common"})
}
