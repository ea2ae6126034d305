package shm

import (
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
