package shm

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

func (c *conn) publisher() ibv.PublishingQP {
	publisher, _ := c.qp.(ibv.PublishingQP)
	return publisher
}

func TestSendIsPublishedOnceThePeerHasRoomForIt(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	require.True(t, a.publisher().Published())
	r.dialer.send(a, 0, ibv.SendSignaled, []byte("waits"))
	assert.False(t, a.publisher().Published())

	r.server.post(0, 2)
	r.dialer.await(t, 1)
	eventually(t, a.publisher().Published)
	r.dialer.send(a, 0, 0, []byte("goes at once"))
	assert.True(t, a.publisher().Published())
}

func TestPublishedSendOutlivesTheLink(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 2)
	r.dialer.send(a, 0, 0, []byte("kept"))
	require.True(t, a.publisher().Published())

	r.server.end(nil)
	require.NoError(t, b.qp.Flush())
	assert.False(t, a.publisher().Published(), "the peer has stopped looking")
	got := r.server.await(t, 1)[0]
	assert.Equal(t, "kept", string(r.server.buffer(got.ID)[:got.Len]))
	assert.True(t, b.publisher().Intact())
}

func TestQPThatFailsAloneIsNotIntact(t *testing.T) {
	r := newRig(t)
	_, b := r.connect(endless)
	require.NoError(t, b.qp.Flush())
	assert.False(t, b.publisher().Intact())
	assert.False(t, b.publisher().Published())
}

func TestTrySendGoesAtOnceOrNotAtAll(t *testing.T) {
	for _, size := range []int{slotPayload - 2, 2000} {
		r := newRig(t)
		a, _ := r.connect(endless)
		data := bytes.Repeat([]byte{7}, size)
		try := func(data []byte) ibv.Delivery { return a.direct().TrySend([]byte("<"), data) }
		require.Equal(t, ibv.NotSent, try(data), "there is no receive")

		must(r.server.srq.PostRecv([]ibv.RecvRequest{{SGE: ibv.SGE{Buf: r.server.buffer(0)[:size], Key: r.server.mr.LocalKey()}}}))
		require.Equal(t, ibv.NotSent, try(data), "the receive is too short")
		require.Equal(t, ibv.NotSent, try(truncatedFile(t, size-2)))
		require.Empty(t, r.server.pollOnce())

		require.NoError(t, r.server.cq.Arm())
		require.Equal(t, ibv.Published, try(data[1:]))
		require.NoError(t, r.server.cq.Wait())
		require.Equal(t, append([]byte("<"), data[1:]...), r.server.buffer(0)[:r.server.await(t, 1)[0].Len])
		require.Empty(t, r.dialer.pollOnce(), "it has no completion")

		r.server.post(0, 1)
		r.server.own.ended.Store(1)
		require.Equal(t, ibv.Unconfirmed, try(data))
	}
}

func TestTrySendDoesNotPassASendThatWaits(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.dialer.send(a, 0, 0, []byte("first"))
	r.server.post(0, 2)
	eventually(t, func() bool { return a.direct().TrySend(nil, []byte("second")) == ibv.Published })
	for i, got := range r.server.await(t, 2) {
		require.Equal(t, []string{"first", "second"}[i], string(r.server.buffer(got.ID)[:got.Len]))
	}
}

func TestOnlyAStreamOfShortMessagesIsPaced(t *testing.T) {
	for _, c := range []struct {
		size            int
		answered, paced bool
	}{{1, false, true}, {1, true, false}, {slotPayload + 1, false, false}} {
		r := newRig(t)
		a, b := r.connect(endless)
		r.server.post(0, paceSample)
		r.dialer.post(0, paceSample)
		for range paceSample {
			require.Equal(t, ibv.Published, a.direct().TrySend(nil, make([]byte, c.size)))
			require.Len(t, r.server.pollOnce(), 1)
			if c.answered {
				require.Equal(t, ibv.Published, b.direct().TrySend(nil, []byte("x")))
			}
		}
		queue, _ := r.server.cq.(*cq)
		require.Equal(t, c.paced, queue.pacer.due)
		require.Empty(t, r.server.pollOnce())
		require.False(t, queue.pacer.due, "an empty poll waits once at most")
	}
}
