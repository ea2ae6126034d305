package shm

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// narrowRig has a dialer whose side takes all of the first part of its arena.
func narrowRig(t *testing.T, connections int) (r *rig, fromServer *conn) {
	r = unswept(t)
	r.provider.arenaSize, r.provider.spareSize = recvSlots*bufferSize, 4<<20
	for range connections {
		_, fromServer = r.connect(endless)
	}
	return r, fromServer
}

func (r *rig) allocSpare() (mr ibv.MR) {
	eventually(r.t, func() bool {
		mr, _ = r.dialer.pd.AllocMR(4*bufferSize, ibv.AccessLocalWrite)
		return mr != nil
	})
	for id := range uint64(4) {
		must(r.dialer.srq.PostRecv([]ibv.RecvRequest{{ID: id, SGE: ibv.SGE{Buf: mr.Bytes()[id*bufferSize:][:bufferSize], Key: mr.LocalKey()}}}))
	}
	return mr
}

func TestLinkOfFewConnectionsStaysNarrow(t *testing.T) {
	r, _ := narrowRig(t, fewConnections)
	_, err := r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite)
	require.ErrorAs(t, err, new(*ibv.LimitError))
	require.Nil(t, r.dialer.own.wide.Load())
}

func TestLinkStaysNarrowUnlessTheMemoryShareHoldsAllOfIt(t *testing.T) {
	outliveEarlierLinks(t)
	r, _ := narrowRig(t, fewConnections+1)
	others := ration.Memory.Share() - int64(r.dialer.own.size)
	ration.Memory.Charge(others)
	defer ration.Memory.Give(others)
	_, err := r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite)
	require.ErrorAs(t, err, new(*ibv.LimitError))
	require.Nil(t, r.dialer.own.wide.Load())

	r.dialer.own.wideAsked.Store(1) // as a peer with a larger share would
	r.server.followWidth()
	require.Nil(t, r.server.peer.wide.Load())
}

func TestSpareMemoryCarriesMessagesAndIsUnmappedAfterUse(t *testing.T) {
	outliveEarlierLinks(t)
	r, c := narrowRig(t, fewConnections+1)
	for range 2 {
		before := ration.AddressSpace.Used()
		mr := r.allocSpare()
		require.Equal(t, before+2*int64(r.dialer.own.size), ration.AddressSpace.Used())
		for _, size := range []int{1, 200, unlockedCopy, bufferSize} {
			r.dialer.sweep()
			r.server.sweep()
			message := bytes.Repeat([]byte{7}, size)
			r.server.send(c, 0, 0, message)
			require.Equal(t, message, mr.Bytes()[r.dialer.await(t, 1)[0].ID*bufferSize:][:size])
		}
		require.NoError(t, mr.Close())
		r.dialer.sweep()
		eventually(t, func() bool { return ration.AddressSpace.Used() == before })
	}
}

func TestQuietPeerHandsBackTheReceivesInSpareMemory(t *testing.T) {
	r, c := narrowRig(t, fewConnections+1)
	defer r.allocSpare().Close()
	r.dialer.post(100, 1)
	for range lightSweeps + 1 {
		r.server.sweep()
	}
	for id, got := range r.dialer.await(t, 4) {
		require.Equal(t, ibv.Completion{ID: uint64(id), Op: ibv.OpRecv, Status: ibv.StatusFlushed}, got)
	}
	r.server.send(c, 0, 0, []byte("next"))
	require.EqualValues(t, 100, r.dialer.await(t, 1)[0].ID)
}

func TestSpareMemoryWaitsForThePeer(t *testing.T) {
	r, _ := narrowRig(t, fewConnections+1)
	r.server.widths.mu.Lock()
	for range 3 {
		_, err := r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite)
		require.ErrorAs(t, err, new(*ibv.LimitError))
	}
	r.server.widths.mu.Unlock()
	require.NoError(t, r.allocSpare().Close())
}

func TestLoanKeepsAWideMapping(t *testing.T) {
	r, c := narrowRig(t, fewConnections+1)
	mr := r.allocSpare()
	defer mr.Close()
	loan := c.direct().Claim(bufferSize)
	r.dialer.own.wideAsked.Add(1) // as an honest peer would not
	r.server.followWidth()
	loan.Bytes()[0] = 1
	loan.Release()
	r.server.followWidth()
	require.Nil(t, r.server.peer.wide.Load())

	r.server.send(c, 0, 0, make([]byte, 200))
	require.ErrorContains(t, receiveFrom(t, r.server.removed).Cause, "a receive has offset")
}
