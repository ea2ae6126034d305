package shm

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// fill has every slot and many receives of the server written, and posts them again.
func (r *rig) fill(from *conn) {
	const buffers = 64
	message := bytes.Repeat([]byte{1}, bufferSize)
	r.server.post(0, buffers)
	for range messageSlots {
		r.dialer.send(from, 0, ibv.SendSignaled, message)
		r.dialer.pollOnce()
		r.server.post(r.server.await(r.t, 1)[0].ID, 1)
	}
}

func idleMemory() int64 { return 12 * int64(os.Getpagesize()) }

func TestIdleLinkGivesItsPagesBackAndStopsItsTimer(t *testing.T) {
	server := newProvider()
	server.sweepPeriod = time.Millisecond
	ln := must(server.Listen(anyLoopback, ibv.ListenOptions{}))
	t.Cleanup(func() { _ = ln.Close() })
	r := newRigOn(t, ln)
	r.provider.sweepPeriod = time.Millisecond
	c, _ := r.connect(endless)
	r.fill(c)
	eventually(t, func() bool {
		return r.server.measure() <= idleMemory() && !r.server.sweeper.pending.Load() && !r.dialer.sweeper.pending.Load()
	})
}

// rest has s swept until it has no timer.
func (s *side) rest() {
	for s.sweep(); s.sweeper.pending.Load(); {
		s.sweep()
	}
}

// Both ends are charged for both regions, whichever of them gives the pages back.
func TestEndThatRestsFirstHearsOfWhatTheOtherGivesBack(t *testing.T) {
	for name, giveBack := range map[string]func(*rig){
		"trim":    func(*rig) {},
		"discard": func(r *rig) { r.dialer.mr.(ibv.SparseMR).Discard(0, 64*bufferSize) },
	} {
		t.Run(name, func(t *testing.T) {
			r := unswept(t)
			c, _ := r.connect(endless)
			if name == "trim" {
				r.fill(c)
			} else {
				clear(r.dialer.mr.Bytes()[:64*bufferSize])
				must(0, r.server.peer.open(64*bufferSize))
			}
			eventually(t, func() bool { return r.server.service.kicks.Load() == 0 })
			r.dialer.sweep()
			r.server.rest()
			require.GreaterOrEqual(t, r.server.Memory(), int64(64*bufferSize))

			giveBack(r)
			r.dialer.rest()
			eventually(t, r.server.sweeper.pending.Load)
			r.server.rest()
			require.LessOrEqual(t, r.server.Memory(), idleMemory())
		})
	}
}

func TestLoanThatIsNotSentIsTrimmed(t *testing.T) {
	r := unswept(t)
	c, _ := r.connect(endless)
	r.server.post(0, 8)
	loan := c.direct().Claim(bufferSize)
	clear(loan.Bytes())
	eventually(t, func() bool { return r.dialer.service.kicks.Load() == 0 })
	r.dialer.rest()
	require.NotZero(t, allocated(r.server.buffer(0)))

	loan.Release()
	require.True(t, r.dialer.sweeper.pending.Load())
	r.dialer.rest()
	require.Zero(t, allocated(r.server.buffer(0)))
}

// Linux before 5.1 has no seal that would refuse the hole.
func TestCommittedLinkDiscardsNothing(t *testing.T) {
	r := unswept(t)
	r.connect(endless)
	eventually(t, func() bool { return r.server.service.kicks.Load() == 0 })
	r.server.version = committedVersion
	clear(r.server.buffer(0))
	r.server.mr.(ibv.SparseMR).Discard(0, bufferSize)
	require.NotZero(t, allocated(r.server.buffer(0)))
}

func TestLinkIsChargedAsItGrowsAndKeepsWhatItUses(t *testing.T) {
	r := unswept(t)
	c, _ := r.connect(endless)
	require.LessOrEqual(t, r.server.measure(), idleMemory())
	r.fill(c)
	for _, s := range []*side{r.server, r.dialer} {
		eventually(t, func() bool { return s.Memory() >= 64*bufferSize })
		s.sweep()
		require.GreaterOrEqual(t, s.measure(), int64(64*bufferSize))
	}
	require.GreaterOrEqual(t, ration.Memory.Used(), int64(2*64*bufferSize))

	// A heartbeat does not hold what bulk has touched.
	for range lightSweeps {
		require.GreaterOrEqual(t, r.dialer.measure(), int64(64*bufferSize))
		r.dialer.send(c, 0, 0, []byte("beat"))
		r.server.await(t, 1)
		r.server.sweep()
		r.dialer.sweep()
	}
	require.LessOrEqual(t, r.dialer.measure(), idleMemory()+lightSweeps*bufferSize)
}

func TestReceivesThatAreNotDiscardableKeepTheirBytes(t *testing.T) {
	r := unswept(t)
	c, _ := r.connect(endless)
	r.server.own.discardable.Store(0)
	r.fill(c)
	r.dialer.trim()
	require.Equal(t, bytes.Repeat([]byte{1}, 64*bufferSize), r.server.mr.Bytes()[:64*bufferSize])
}

// Trims fall between any two steps of messages, loans and receives that are still read.
func TestTrimLosesNoByte(t *testing.T) {
	const buffers = 24
	r := unswept(t)
	c, _ := r.connect(endless)
	random := rand.New(rand.NewPCG(1, 2))
	text := func(n int) []byte { return bytes.Repeat([]byte{byte(1 + random.IntN(255))}, n) }
	type held struct {
		id   uint64
		want []byte
	}
	var sent [][]byte
	var kept []held
	var loan ibv.Claim
	var lent []byte
	r.server.post(0, buffers)
	for range 20000 {
		room := len(sent)+len(kept) < buffers-1
		switch step := random.IntN(8); {
		case step <= 1 && room:
			sent = append(sent, text([]int{1, slotPayload, 5000, bufferSize}[random.IntN(4)]))
			r.dialer.send(c, 0, ibv.SendSignaled, sent[len(sent)-1])
			r.dialer.pollOnce()
		case step == 2 && loan == nil:
			if loan = c.direct().Claim(bufferSize); loan != nil {
				lent = text(bufferSize)
				copy(loan.Bytes(), lent)
			}
		case step == 2 && room:
			require.Equal(t, ibv.Published, loan.TrySend(bufferSize))
			loan.Release()
			sent, loan = append(sent, lent), nil
		case step == 3:
			got := make([]ibv.Completion, 1+random.IntN(4))
			for _, done := range got[:must(r.server.cq.Poll(got))] {
				kept, sent = append(kept, held{done.ID, sent[0]}), sent[1:]
			}
		case step <= 5 && len(kept) > 0:
			require.True(t, bytes.HasPrefix(r.server.buffer(kept[0].id), kept[0].want))
			r.server.post(kept[0].id, 1)
			kept = kept[1:]
		case step == 6:
			r.server.own.slotsTaken.Store(r.server.rx.head.Load())
		case step == 7:
			r.dialer.trim()
		}
	}
	if loan != nil {
		loan.Release()
	}
	require.Len(t, r.server.pollOnce(), len(sent))
	require.Greater(t, r.server.rx.head.Load(), uint64(2*messageSlots))
}

func TestEndsMayHaveArenasOfDifferentSizes(t *testing.T) {
	small := must(New(Config{ReceiveMemory: 1 << 20}))
	device := resolve(t, small, listen(t, anyLoopback, ibv.ListenOptions{}).Addr()).Device()
	require.Equal(t, 1<<20, device.Attr().MaxReceiveMemory)
	pd := must(device.AllocPD())
	defer pd.Close()
	defer must(pd.AllocMR(1<<20, ibv.AccessLocalWrite)).Close()
	_, err := pd.AllocMR(1, ibv.AccessLocalWrite)
	require.ErrorContains(t, err, "receive memory on one shm link (1024 KiB)")

	for _, bad := range []int{-1, maxArenaSize + 1} {
		_, err := New(Config{ReceiveMemory: bad})
		require.ErrorContains(t, err, "ReceiveMemory")
	}
}
