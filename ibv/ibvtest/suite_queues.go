package ibvtest

import (
	"errors"
	"math"
	"net"
	"runtime"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/race"
)

func checkSendRecv(x *fixture) {
	client, server := x.connect()
	for _, size := range []int{1, 63, 64, 1024, 4097, 65536} {
		transfer(client, server, pattern(size, 1))
		transfer(server, client, pattern(size, 2))
	}
	client.expectNothing()
	server.expectNothing()
}

func checkGather(x *fixture) {
	client, server := x.connect()
	data := pattern(5000, 1)
	tail, head := client.holding(data[13:]), client.holding(data[:13])
	r := server.offer(len(data))
	client.succeeds(client.post(ibv.OpSend, ibv.SendSignaled, head, tail), ibv.OpSend)
	server.receives(r, data)
}

func checkInline(x *fixture) {
	client, server := x.connect()
	size := min(client.qp.MaxInline(), 4096)
	x.needs(size >= 2, "inline sends")
	data, r := pattern(size, 1), server.offer(size)
	list := []ibv.SGE{{Buf: data}}
	if client.attr.CopiesOnPost {
		list = []ibv.SGE{{Buf: data[:1]}, {Buf: data[1:]}}
	}
	id := client.post(ibv.OpSend, ibv.SendSignaled|ibv.SendInline, list...)
	clear(data)
	client.succeeds(id, ibv.OpSend)
	server.receives(r, pattern(size, 1))
}

// checkSignaling fills the send queue several times over, so one completion
// must free every slot before it.
func checkSignaling(x *fixture) {
	client, server := x.connect()
	for range 3 {
		server.receivesBurst(burst(client, server, suiteDepth))
		client.expectNothing()
	}
}

func checkProbe(x *fixture) {
	client, server := x.connect()
	client.succeeds(client.post(ibv.OpProbe, ibv.SendSignaled), ibv.OpWrite)
	r := server.offer(8)
	client.post(ibv.OpProbe, 0)
	client.succeeds(client.send([]byte("after")), ibv.OpSend)
	server.receives(r, []byte("after"))
	server.succeeds(server.post(ibv.OpProbe, ibv.SendSignaled), ibv.OpWrite)
	server.expectNothing()
	client.expectNothing()
}

func checkSRQ(x *fixture) {
	x.server.wantSRQ = true
	client1, server1 := x.connect()
	x.needs(server1.srq != nil, "SRQ")
	client2, server2 := x.connect()
	require.NotEqual(x.t, server1.qp.Num(), server2.qp.Num())
	transfer(client2, server2, []byte("two"))
	transfer(client1, server1, []byte("one"))

	// A QP that fails takes none of the shared receives along.
	r := server1.offer(8)
	require.NoError(x.t, server1.qp.Flush())
	server1.expectNothing()
	require.NoError(x.t, server1.qp.Close())
	client2.succeeds(client2.send([]byte("kept")), ibv.OpSend)
	server2.receives(r, []byte("kept"))
}

func checkSRQLimit(x *fixture) {
	x.server.wantSRQ = true
	client, server := x.connect()
	x.needs(server.srq != nil, "SRQ")
	for range 4 {
		server.offer(8)
	}
	err := server.srq.ArmLimit(3)
	x.needs(!errors.Is(err, errors.ErrUnsupported), "SRQ limit event")
	require.NoError(x.t, err)
	client.succeeds(client.send([]byte("3 left")), ibv.OpSend)
	require.Empty(x.t, server.srqEvents)
	client.succeeds(client.send([]byte("2 left")), ibv.OpSend)
	x.hear(server.srqEvents, ibv.EventSRQLimit)
}

func checkRNRWait(x *fixture) {
	client, server := x.connect()
	x.needs(client.attr.RetriesRNR, "RNR retry")
	first, second := client.send([]byte("one")), client.send([]byte("two"))
	// Long enough for more attempts than any finite count allows.
	time.Sleep(20 * x.params.RNRDelay)
	client.expectNothing()
	server.receives(server.offer(8), []byte("one"))
	server.receives(server.offer(8), []byte("two"))
	client.succeeds(first, ibv.OpSend)
	client.succeeds(second, ibv.OpSend)
}

func checkRNRRetryExceeded(x *fixture) {
	x.params.RNRRetry = 1
	client, _ := x.connect()
	x.needs(client.attr.RetriesRNR, "RNR retry")
	client.fails(client.post(ibv.OpSend, 0, client.buffer(8)), ibv.StatusRNRRetryExceeded)
}

func checkTooLong(x *fixture) {
	client, server := x.connect()
	r, beyond := server.offer(16), server.buffer(256)
	id := client.send(pattern(200, 1))
	// Soft-RoCE blames the receive request instead of the length.
	server.fails(r.ID, ibv.StatusLocalLength, ibv.StatusLocalQPOperation, ibv.StatusRemoteInvalidRequest)
	assert.Empty(x.t, unpadded(beyond.Buf))
	if !client.attr.CompletesEarly {
		client.fails(id, ibv.StatusRemoteInvalidRequest, ibv.StatusRemoteOperation)
		client.flushesLatePost()
	}
}

// flushesLatePost has a failed QP flush a send, or else refuse it as flushed.
func (e *end) flushesLatePost() {
	late := []ibv.SendRequest{{ID: e.newID(), List: []ibv.SGE{e.buffer(8)}}}
	if n, err := e.qp.PostSend(late); err != nil {
		require.Equal(e.t, &ibv.StatusError{Status: ibv.StatusFlushed}, err)
	} else {
		e.posted(1, n, err)
		e.fails(late[0].ID, ibv.StatusFlushed)
	}
}

func checkFlush(x *fixture) {
	client, _ := x.connect()
	var pending []uint64
	if client.srq == nil {
		pending = append(pending, client.offer(8).ID, client.offer(8).ID)
	}
	if client.attr.RetriesRNR {
		pending = append(pending, client.post(ibv.OpSend, 0, client.buffer(8)), client.send([]byte("stuck")))
	}
	require.NoError(x.t, client.qp.Flush())
	for _, id := range pending {
		client.fails(id, ibv.StatusFlushed)
	}
	client.flushesLatePost()
	client.expectNothing()
	if q, ok := client.qp.(ibv.QueryableQP); ok {
		attr, err := q.Query()
		require.NoError(x.t, err)
		assert.Equal(x.t, ibv.StateError, attr.State)
	}
}

func checkWait(x *fixture) {
	client, server := x.connect()
	cq := server.cq

	// An armed completion counts even if it came before Wait.
	r := server.offer(8)
	require.NoError(x.t, cq.Arm())
	client.succeeds(client.send([]byte("armed")), ibv.OpSend)
	server.wait()
	server.receives(r, []byte("armed"))

	cq.Wake()
	server.wait()

	woken := make(chan error, 1)
	go func() { woken <- cq.Wait() }()
	cq.Wake()
	require.NoError(x.t, await(x, woken, "Wake to end a Wait"))

	go func() {
		err := cq.Wait()
		for err == nil {
			err = cq.Wait()
		}
		woken <- err
	}()
	runtime.Gosched()
	server.close()
	require.ErrorIs(x.t, await(x, woken, "Close to end a Wait"), net.ErrClosed)
}

func checkNoAllocations(x *fixture) {
	if race.Enabled {
		x.t.Skip("the race detector makes sync.Pool allocate")
	}
	client, server := x.connect()
	receive := []ibv.RecvRequest{{SGE: server.buffer(64)}}
	send := []ibv.SendRequest{{Flags: ibv.SendSignaled, List: []ibv.SGE{client.buffer(64)}}}
	into := make([]ibv.Completion, 4)
	check := func(n int, err error) int {
		if err != nil || x.ctx.Err() != nil || into[0].Status != ibv.StatusSuccess {
			x.t.Fatal(err, x.ctx.Err(), into[0].Err())
		}
		return n
	}
	// The count covers the whole process, so the quietest attempt is the true one.
	const attempts, rounds = 10, 32
	fewest := uint64(math.MaxUint64)
	var before, after runtime.MemStats
	for i := 0; i < attempts && fewest >= rounds; i++ {
		runtime.ReadMemStats(&before)
		for range rounds {
			check(server.postRecv(receive))
			check(0, server.cq.Arm())
			check(client.qp.PostSend(send))
			for _, cq := range [...]ibv.CQ{server.cq, client.cq} {
				for check(cq.Poll(into)) == 0 {
					runtime.Gosched()
				}
			}
		}
		runtime.ReadMemStats(&after)
		fewest = min(fewest, after.Mallocs-before.Mallocs)
	}
	assert.Zero(x.t, fewest/rounds, "allocations for each message")
}
