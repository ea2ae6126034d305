package shm

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func openBell(t *testing.T) (*bell, *ringer) {
	state, b, r := new(bellState), new(bell), new(ringer)
	peerEnd := must(b.open(state, func(err error) { t.Error(err) }))
	defer closeAll(peerEnd)
	t.Cleanup(b.close)
	require.NoError(t, r.open(state, peerEnd, func() bool { return false }))
	t.Cleanup(r.close)
	// The owner may have kept the peer's end, and can change its flags.
	require.NoError(t, unix.SetNonblock(peerEnd, false))
	return b, r
}

func TestBellIsEmptyWhileItsOwnerSleeps(t *testing.T) {
	b, r := openBell(t)
	for _, rings := range []int{1, 1, 2000, 1} { // more than the socket holds
		for range rings {
			b.arm()
			r.ring()
		}
		require.NoError(t, b.file.Raw.Control(func(socket uintptr) {
			require.True(t, ready(socket, unix.POLLIN))
			require.True(t, b.rang(socket))
			for looks := 0; b.rang(socket); looks++ {
				require.Less(t, looks, rings/drainReads)
			}
			require.False(t, ready(socket, unix.POLLIN))
		}))
	}
}

func TestBellRingsOnWhenItsRingerKeepsTheCore(t *testing.T) {
	b, r := openBell(t)
	for _, keeps := range []bool{true, true, false, true} {
		r.keepsCore = func() bool { return keeps }
		b.arm()
		r.ring()
		require.NoError(t, b.file.Raw.Control(func(socket uintptr) {
			require.True(t, ready(socket, unix.POLLIN))
			require.True(t, b.rang(socket))
			require.False(t, b.rang(socket))
			require.False(t, ready(socket, unix.POLLIN|unix.POLLRDHUP))
		}))
	}
}

func TestLinkIsBusyAfterMoreThanATurnOfMessages(t *testing.T) {
	var l link
	for _, c := range []struct {
		sent, received uint64
		busy           bool
	}{{1, 1, false}, {turnMessages, 0, false}, {turnMessages + 1, 0, true}, {1, turnMessages, true}, {1, 1, false}} {
		l.tx.sent += c.sent
		l.rx.head.Add(c.received)
		require.Equal(t, c.busy, l.busySinceRing(), c)
	}
}

func TestFloodedBellIsEmptiedOverSeveralWaits(t *testing.T) {
	b, r := openBell(t)
	must(unix.Write(r.socket, make([]byte, drainReads*drainSize+1)))
	require.NoError(t, b.file.Raw.Control(func(socket uintptr) {
		require.True(t, b.rang(socket))
		require.False(t, b.rang(socket))
		require.False(t, ready(socket, unix.POLLIN))
	}))
}

func TestDescriptorSentToABellEndsTheLinkAndHoldsNobody(t *testing.T) {
	for _, flags := range []int{0, unix.MSG_OOB} {
		honest, fake := socketPair()
		defer fake.close()
		l := newLink(newProvider(), honest, place{})
		closeAll(must(l.offer()))
		_, fds, err := fake.receive()
		require.NoError(t, err)
		defer closeAll(fds...)

		lingering := lingeringSocket(t)
		if unix.Sendmsg(fds[1], []byte{0}, unix.UnixRights(lingering), nil, flags) != nil { // a kernel without MSG_OOB
			require.NoError(t, unix.Sendmsg(fds[1], []byte{0}, unix.UnixRights(lingering), nil, 0))
		}
		closeAll(lingering)

		done := make(chan struct{})
		go func() {
			_ = l.cqBell.file.Raw.Control(func(socket uintptr) { l.cqBell.rang(socket) })
			l.releaseResources()
			close(done)
		}()
		receiveFrom(t, done)
		require.True(t, l.ended())
		require.ErrorIs(t, l.ending.Load().cause, unix.EPROTO)
	}
}
