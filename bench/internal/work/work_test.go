package work

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func TestFind(t *testing.T) {
	for name, size := range map[string]int{"rtt-1": 1, "write-2k": 2048, "write-4m": 4 << 20, "rtt-1p": 0, "idle-read-5": 0} {
		w, err := Find(name)
		require.NoError(t, err)
		assert.Equal(t, size, w.Size, name)
	}
	for _, name := range []string{"", "-", "rtt", "rtt-", "rtt-0", "rtt--1", "rtt-65m", "rtt-1g", "fanout-65", "ulimit-15", "rtt-99999999999999999999"} {
		_, err := Find(name)
		assert.ErrorContains(t, err, "want", name)
	}
}

// checkedSink returns a sender whose sink reports how it ended.
func checkedSink(t *testing.T) (*sender, <-chan error) {
	near, far := net.Pipe()
	t.Cleanup(func() { _ = near.Close() })
	ended := make(chan error, 1)
	go func() { ended <- sink(far, make([]byte, 100), new(atomic.Int64)) }()
	return &sender{conn: near}, ended
}

func TestConfirmNoticesLostBytes(t *testing.T) {
	s, _ := checkedSink(t)
	s.message = pattern(3 * patternPeriod)
	for range 2 {
		require.NoError(t, s.write())
		require.NoError(t, s.confirm())
	}
	s.sent++
	assert.EqualError(t, s.confirm(), "sent 1507 bytes, but the receiver counted 1506")
}

func TestCheckedSinkNoticesRepeatedBytes(t *testing.T) {
	s, ended := checkedSink(t)
	s.message = pattern(64)
	require.NoError(t, s.write())
	require.NoError(t, s.write())
	assert.EqualError(t, <-ended, "wrong data in the 64 bytes from offset 64")
}

// scriptedPeer gives its answers in turn.
type scriptedPeer struct {
	Peer
	answers []Answer
}

func (p *scriptedPeer) Ask(Question) (next Answer, _ error) {
	next, p.answers = p.answers[0], p.answers[1:]
	return next, nil
}

func TestAwaitReceivedWantsTheExactCount(t *testing.T) {
	counted := func(n int64) Answer { return Answer{Received: []int64{n}} }
	peer := &scriptedPeer{answers: []Answer{{}, counted(9), counted(10), counted(11), {Fault: "broken"}}}
	require.NoError(t, awaitReceived(peer, 10))
	assert.EqualError(t, awaitReceived(peer, 10), "sent 10 bytes, but the receiver counted 11")
	assert.EqualError(t, awaitReceived(peer, 10), "the receiver failed")
}

func TestCommitSendsExactlyTheSize(t *testing.T) {
	const size = 100_001 // more than one loan holds
	near, far := net.Pipe()
	var received atomic.Int64
	ended := make(chan error)
	go func() { ended <- peekAndCount(rnet.Lending(far), &received) }()
	sent, err := commit(rnet.Lending(near), size)
	require.NoError(t, err)
	require.NoError(t, near.Close())
	assert.ErrorIs(t, <-ended, io.EOF)
	assert.Equal(t, size, sent)
	assert.EqualValues(t, size, received.Load())
}

func TestWorkerCountsEveryOperationAndThenConfirms(t *testing.T) {
	var calls, confirmed int64
	w := worker{untimed: 50, op: func() error { calls++; return nil }, confirm: func() error { confirmed = calls; return nil }}
	for range 20 {
		require.NoError(t, w.run(0))
	}
	assert.Equal(t, calls, w.ops)
	assert.Equal(t, calls, confirmed)
	assert.Greater(t, calls, int64(20))
}

func TestRNRCountersAreSummedOverPorts(t *testing.T) {
	root := t.TempDir()
	for name, text := range map[string]string{
		"rxe0/ports/1/hw_counters/rcvd_rnr_err":    "3\n",
		"rxe1/ports/1/hw_counters/rcvd_rnr_err":    "4\n",
		"rxe1/ports/1/hw_counters/sent_pkts":       "99\n",
		"mlx5_0/ports/2/hw_counters/out_of_buffer": "0\n",
	} {
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	assert.Equal(t, map[string]int64{"rcvd_rnr_err": 7, "out_of_buffer": 0}, readRNR(root))
	assert.Empty(t, readRNR(filepath.Join(root, "absent")))
}

func TestAllReduceSumsAndItsCheckNoticesAWrongTerm(t *testing.T) {
	const size = 1001 * floatSize // not a whole number of chunks
	var near, far [ranks]net.Conn
	for i := range ranks {
		near[i], far[i] = net.Pipe()
	}
	var ring [ranks]*rank
	for i := range ring {
		ring[i] = newRank(i, size, far[(i+ranks-1)%ranks], near[i])
	}
	reduce := func() { require.NoError(t, inParallel(ranks, func(i int) error { return ring[i].allReduce() })) }
	reduce()
	for _, r := range ring {
		require.NoError(t, r.check())
	}
	ring[2].input[1000]++
	reduce()
	for _, r := range ring {
		assert.ErrorContains(t, r.check(), "at index 1000")
	}
}

func TestDownloadsAreChecked(t *testing.T) {
	var checker patternChecker
	_, err := checker.Write(pattern(patternPeriod + 1))
	require.NoError(t, err)
	_, err = checker.Write(pattern(2))
	assert.EqualError(t, err, "wrong data in the 2 bytes from offset 252")
}

func TestProportionalMemoryLeavesOutOnlyOrdinaryFiles(t *testing.T) {
	const smaps = `00400000-00800000 r-xp 00000000 fe:00 12 /usr/bin/a b
Size: 4096 kB
Pss: 1000 kB
c000000000-c000400000 rw-p 00000000 00:00 0
Size: 4096 kB
Pss: 200 kB
Pss_Dirty: 200 kB
7f0000000000-7f0000100000 rw-s 00000000 00:01 7 /memfd:region (deleted)
Size: 1024 kB
Pss: 30 kB
VmFlags: rd wr sh mr mw me ms
7ffc00000000-7ffc00020000 rw-p 00000000 00:00 0 [stack]
Size: 128 kB
Pss: 4 kB
`
	assert.EqualValues(t, 234<<10, sumOf(withoutFiles(smaps), "Pss:"))
	assert.EqualValues(t, 9344<<10, sumOf(smaps, "Size:"))
}
