package shm

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

func (c *conn) direct() ibv.DirectQP {
	direct, _ := c.qp.(ibv.DirectQP)
	return direct
}

func (c *conn) claim() ibv.Claim { return c.direct().Claim(bufferSize) }

// filled returns a claim that is full of one byte.
func filled(t *testing.T, c *conn, with byte) (claim ibv.Claim, want []byte) {
	claim, want = c.claim(), bytes.Repeat([]byte{with}, bufferSize)
	require.NotNil(t, claim)
	copy(claim.Bytes(), want)
	return claim, want
}

func TestMessagesPassAClaimWhileTheRingsGoRound(t *testing.T) {
	for _, size := range []int{slotPayload, slotPayload + 1, bufferSize} {
		r := newRig(t)
		a, _ := r.connect(endless)
		r.server.post(0, 8)
		claim, want := filled(t, a, 7)
		for i := range 3 * recvSlots {
			r.dialer.send(a, 0, ibv.SendSignaled, make([]byte, []int{1, 200, unlockedCopy}[i%3]))
			r.dialer.await(t, 1)
			r.server.post(r.server.await(t, 1)[0].ID, 1)
		}
		require.Equal(t, ibv.Published, claim.TrySend(size))
		require.Equal(t, ibv.NotSent, claim.TrySend(size), "a claim carries one message")
		claim.Release()
		require.Empty(t, r.dialer.pollOnce())
		got := r.server.await(t, 1)[0]
		require.Equal(t, want[:size], r.server.buffer(got.ID)[:got.Len])
	}
}

func TestQPKnowsWhetherItsPeerIsAnotherUser(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	require.True(t, a.direct().SameUser())
	require.True(t, b.direct().SameUser())

	other := unix.Geteuid() + 1
	require.NoError(t, newProvider(other).admitUser(r.dialer.socket, &unix.Ucred{Uid: uint32(other)}))
	require.False(t, a.direct().SameUser())
}

func TestClaimsLeaveMostReceivesToOthers(t *testing.T) {
	for receives, most := range map[uint64]int{3: 0, 4: 1, 40: 10, recvSlots: loanSlots} {
		r := newRig(t)
		a, _ := r.connect(endless)
		r.server.post(0, receives)
		for range 2 { // what is released can be claimed again
			var claims []ibv.Claim
			for c := a.claim(); c != nil; c = a.claim() {
				claims = append(claims, c)
			}
			for _, c := range claims {
				c.Release()
			}
			require.Len(t, claims, most)
		}
	}
}

func TestClaimWaitsItsTurnAndFreesAWaitingSend(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.server.post(0, 4)
	claim, _ := filled(t, a, 7)
	for i := range byte(4) {
		r.dialer.send(a, 0, 0, []byte{i})
	}
	require.Equal(t, ibv.NotSent, claim.TrySend(1), "it would pass the send that waits")
	claim.Release()
	for i, got := range r.server.await(t, 4) {
		require.Equal(t, []byte{byte(i)}, r.server.buffer(got.ID)[:got.Len])
	}
}

func TestClaimKeepsItsBytesWhenThePeerFreesItsReceives(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 8)
	claim, want := filled(t, a, 7)
	s := r.server
	require.NoError(t, b.qp.Close())
	require.NoError(t, s.srq.Close())
	require.NoError(t, s.mr.Close())
	s.srq = must(s.pd.CreateSRQ(ibv.SRQConfig{Depth: recvSlots}))
	s.mr = must(s.pd.AllocMR(recvSlots*bufferSize, ibv.AccessLocalWrite))
	r.carries()
	require.Equal(t, want, claim.Bytes())
	require.Equal(t, ibv.NotSent, claim.TrySend(1))

	claim.Release()
	r.carries()
	require.NoError(t, must(s.pd.AllocMR(1, ibv.AccessLocalWrite)).Close())
	require.Empty(t, s.memory.onLoan)
	require.Zero(t, allocated(s.own.arena[:bufferSize]))
}

func TestClaimOutlivesTheLink(t *testing.T) {
	var claim ibv.Claim
	var want []byte
	var l *link
	t.Run("with a link", func(t *testing.T) {
		r := newRig(t)
		a, _ := r.connect(endless)
		r.server.post(0, 8)
		claim, want = filled(t, a, 7)
		l = r.dialer.link
	})
	eventually(t, func() bool { return l.resourceRefs.Load() == 1 })
	require.Equal(t, ibv.NotSent, claim.TrySend(1))
	require.Equal(t, want, claim.Bytes())
	claim.Release()
	require.Zero(t, l.resourceRefs.Load())
}

func TestClaimThatThePeerMayMissIsNotPublished(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.server.post(0, 8)
	claim, want := filled(t, a, 7)
	defer claim.Release()
	r.server.own.ended.Store(1)
	require.Equal(t, ibv.Unconfirmed, claim.TrySend(bufferSize))
	require.True(t, r.dialer.ended(), "so that nothing overwrites it")
	require.Equal(t, want, claim.Bytes())
}

func TestMessageThatCrossesAWithdrawalIsDropped(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 1)
	l := r.dialer.link
	l.tx.mu.Lock()
	c, ok := l.claimReceive()
	l.tx.mu.Unlock()
	require.True(t, ok)
	require.NoError(t, b.qp.Close())
	require.NoError(t, r.server.srq.Close())
	r.server.srq = must(r.server.pd.CreateSRQ(ibv.SRQConfig{Depth: recvSlots}))
	r.server.post(0, recvSlots)
	l.tx.mu.Lock()
	l.stamp(l.nextSlot(), c, a.qp.Num(), 1)
	l.tx.mu.Unlock()

	for range recvSlots / 64 {
		next, _ := r.connect(endless)
		for range 64 {
			r.dialer.send(next, 0, 0, []byte("x"))
		}
	}
	require.Len(t, r.server.pollOnce(), recvSlots)
}

func TestClaimsGoRoundFewBuffersOfADeepQueue(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.server.post(0, recvSlots)
	used := map[uint64]bool{}
	for range recvSlots {
		claim := a.claim()
		require.Equal(t, ibv.Published, claim.TrySend(1))
		claim.Release()
		id := r.server.await(t, 1)[0].ID
		used[id] = true
		r.server.post(id, 1)
	}
	require.Len(t, used, recentReceives)
}
