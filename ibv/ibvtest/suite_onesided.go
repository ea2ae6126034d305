package ibvtest

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

const (
	// targetSize is whole pages everywhere, so that no rounding extends a region.
	targetSize = 64 << 10
	fullAccess = ibv.AccessLocalWrite | ibv.AccessRemoteWrite | ibv.AccessRemoteRead | ibv.AccessRemoteAtomic
)

// target returns a connection and a region of the server's.
func (x *fixture) target(access ibv.Access) (client, server *end, region ibv.MR) {
	client, server = x.connect()
	x.needs(client.attr.OneSided, "one-sided operations")
	if !server.attr.Atomics {
		access &^= ibv.AccessRemoteAtomic
	}
	return client, server, server.region(targetSize, access)
}

func (e *end) oneSided() ibv.OneSidedQP {
	q, ok := e.qp.(ibv.OneSidedQP)
	require.True(e.t, ok, "DeviceAttr.OneSided promises a OneSidedQP")
	return q
}

// start posts requests, signals the last and returns its ID.
func (e *end) start(requests ...ibv.OneSidedRequest) uint64 {
	last := &requests[len(requests)-1]
	last.ID, last.Flags = e.newID(), last.Flags|ibv.SendSignaled
	n, err := e.oneSided().PostOneSided(requests)
	e.posted(len(requests), n, err)
	return last.ID
}

func operation(op ibv.Op, at ibv.RemoteAddr, list ...ibv.SGE) ibv.OneSidedRequest {
	return ibv.OneSidedRequest{Op: op, Remote: at, List: list}
}

func (e *end) read(at ibv.RemoteAddr, size int) []byte {
	into := e.buffer(size)
	e.succeeds(e.start(operation(ibv.OpRead, at, into)), ibv.OpRead)
	return into.Buf
}

func checkWriteRead(x *fixture) {
	t := x.t
	client, server, region := x.target(fullAccess)
	at, mem, data := region.Remote(), region.Bytes(), pattern(5000, 1)

	tail, head := client.holding(data[7:]), client.holding(data[:7])
	client.succeeds(client.start(operation(ibv.OpWrite, at.Add(3), head, tail)), ibv.OpWrite)
	assert.Equal(t, data, client.read(at.Add(3), len(data)))
	assert.Equal(t, slices.Concat(make([]byte, 3), data), unpadded(mem))

	// The fence makes the write carry what the read brings.
	relay := client.buffer(len(data))
	fenced := operation(ibv.OpWrite, at.Add(targetSize-len(data)), relay)
	fenced.Flags = ibv.SendFence
	client.succeeds(client.start(operation(ibv.OpRead, at.Add(3), relay), fenced), ibv.OpWrite)
	assert.Equal(t, data, client.read(fenced.Remote, len(data)))
	server.expectNothing()

	if client.attr.MaxReadSGE >= 2 {
		tail, head = client.buffer(len(data)-9), client.buffer(9)
		client.succeeds(client.start(operation(ibv.OpRead, at.Add(3), head, tail)), ibv.OpRead)
		assert.Equal(t, data, slices.Concat(head.Buf, tail.Buf))
	}

	// Immediate data is optional on iWARP.
	if !client.attr.RetriesRNR {
		return
	}
	r := server.offer(8)
	write := operation(ibv.OpWriteImmediate, at, client.holding(pattern(100, 2)))
	write.Immediate = 0x01020304
	client.succeeds(client.start(write), ibv.OpWrite)
	assert.Equal(t, write.Immediate, server.succeeds(r.ID, ibv.OpRecvImmediate).Immediate)
	assert.Equal(t, pattern(100, 2), mem[:100])
	assert.Empty(t, unpadded(r.Buf))
}

func checkAtomics(x *fixture) {
	t := x.t
	client, _, region := x.target(fullAccess)
	x.needs(client.attr.Atomics, "atomics")
	const big = 0x0102030405060708
	for _, step := range []struct {
		op                         ibv.Op
		compare, operand, was, now uint64
	}{
		{ibv.OpFetchAdd, 0, big, 0, big},
		{ibv.OpCompareSwap, big + 1, 5, big, big},
		{ibv.OpCompareSwap, big, 5, big, 5},
		{ibv.OpFetchAdd, 0, 1<<64 - 1, 5, 4},
	} {
		old := client.buffer(8)
		request := operation(step.op, region.Remote().Add(8), old)
		request.Compare, request.Operand = step.compare, step.operand
		client.succeeds(client.start(request), step.op)
		assert.Equal(t, step.was, binary.NativeEndian.Uint64(old.Buf))
		assert.Equal(t, step.now, binary.NativeEndian.Uint64(region.Bytes()[8:]))
	}
	second, _ := x.connect()
	third, _ := x.connect()
	checkConcurrentAdds(x, region, client, second, third)
}

// checkConcurrentAdds has every add fetch a different count.
func checkConcurrentAdds(x *fixture, region ibv.MR, clients ...*end) {
	var fetched, want []uint64
	for range 3 {
		var posting sync.WaitGroup
		batches := make([][]ibv.OneSidedRequest, len(clients))
		for i, client := range clients {
			for range suiteDepth {
				add := operation(ibv.OpFetchAdd, region.Remote(), client.buffer(8))
				add.ID, add.Flags, add.Operand = client.newID(), ibv.SendSignaled, 1
				batches[i] = append(batches[i], add)
			}
			q := client.oneSided()
			posting.Go(func() {
				_, err := q.PostOneSided(batches[i])
				assert.NoError(x.t, err)
			})
		}
		posting.Wait()
		for i, client := range clients {
			for _, add := range batches[i] {
				client.succeeds(add.ID, ibv.OpFetchAdd)
				fetched, want = append(fetched, binary.NativeEndian.Uint64(add.List[0].Buf)), append(want, uint64(len(want)))
			}
		}
	}
	slices.Sort(fetched)
	assert.Equal(x.t, want, fetched)
	assert.Equal(x.t, uint64(len(want)), binary.NativeEndian.Uint64(region.Bytes()))
}

// A refusal is a request of 8 bytes that the target's device must turn down.
type refusal struct {
	op         ibv.Op
	withheld   ibv.Access
	offset     int
	keyFlip    uint32
	deregister bool
	want       ibv.Status
}

func (r refusal) check(x *fixture) {
	client, _, region := x.target(fullAccess &^ r.withheld)
	x.needs(r.op < ibv.OpCompareSwap || client.attr.Atomics, "atomics")
	x.needs(r.op != ibv.OpWrite || !client.attr.CompletesEarly, "acknowledged writes")
	copy(region.Bytes(), pattern(targetSize, 1))
	local := client.holding(pattern(8, 2))
	request := operation(r.op, region.Remote().Add(r.offset), local)
	request.Remote.Key ^= r.keyFlip
	request.ID, request.Flags, request.Operand = client.newID(), ibv.SendSignaled, 1
	if r.deregister {
		require.NoError(x.t, region.Deregister())
	}
	n, err := client.oneSided().PostOneSided([]ibv.OneSidedRequest{request})
	if err != nil && r.want == ibv.StatusRemoteInvalidRequest {
		// Soft-RoCE's driver checks the alignment before it posts.
		require.ErrorIs(x.t, err, syscall.EINVAL)
		require.Zero(x.t, n)
	} else {
		client.posted(1, n, err)
		client.fails(request.ID, r.want)
	}
	assert.True(x.t, bytes.Equal(pattern(targetSize, 1), region.Bytes()), "the target changed")
	assert.Equal(x.t, pattern(8, 2), local.Buf)
}
