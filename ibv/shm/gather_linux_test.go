package shm

import (
	"fmt"
	"os"
	"runtime/debug"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// truncatedFile returns size mapped bytes, whose second half the file has lost.
func truncatedFile(t *testing.T, size int) []byte {
	page := os.Getpagesize()
	file := must(os.CreateTemp(t.TempDir(), ""))
	defer file.Close()
	require.NoError(t, file.Truncate(int64(2*page)))
	mapping := must(unix.Mmap(int(file.Fd()), 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	t.Cleanup(func() { must(0, unix.Munmap(mapping)) })
	require.NoError(t, file.Truncate(int64(page)))
	return mapping[page-size/2:][:size]
}

func TestSendFromMemoryThatFaultsChangesNothing(t *testing.T) {
	for _, size := range []int{slotPayload / 2, 4000} {
		for _, receives := range []uint64{0, 1, 2} { // behind a queued send, first in the queue, not queued
			t.Run(fmt.Sprintf("%d bytes, %d receives", size, receives), func(t *testing.T) {
				r := newRig(t)
				a, _ := r.connect(endless)
				r.server.post(0, receives)
				request := func(id uint64, body []byte) ibv.SendRequest {
					return ibv.SendRequest{ID: id, Flags: ibv.SendInline | ibv.SendSignaled, List: []ibv.SGE{{Buf: []byte("<")}, {Buf: body}}}
				}
				bad := request(9, truncatedFile(t, size))

				n, err := a.qp.PostSend([]ibv.SendRequest{request(0, []byte("before")), bad, request(9, []byte("never"))})
				require.Equal(t, 1, n)
				require.Equal(t, syscall.EFAULT, err)
				for range 100 { // more than the send depth
					_, err = a.qp.PostSend([]ibv.SendRequest{bad})
					require.Equal(t, syscall.EFAULT, err)
				}
				require.Zero(t, r.server.own.copying.Load())
				require.False(t, debug.SetPanicOnFault(false), "the caller's own faults stay fatal")

				must(a.qp.PostSend([]ibv.SendRequest{request(1, []byte("after"))}))
				r.server.post(receives, 3)
				received, sent := r.server.await(t, 2), r.dialer.await(t, 2)
				for i, want := range []string{"<before", "<after"} {
					require.Equal(t, want, string(r.server.buffer(uint64(i))[:received[i].Len]))
					require.Equal(t, ibv.Completion{ID: uint64(i), QP: a.qp.Num()}, sent[i])
				}
				require.Empty(t, r.server.pollOnce())
			})
		}
	}
}
