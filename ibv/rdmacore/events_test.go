//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"context"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

func TestDeviceEndFailsABlockedWait(t *testing.T) {
	// Given a handle of zero, abs is a driver that completes nothing.
	var abs function
	_, err := openLibrary("libc.so.6", map[string]*function{"abs": &abs})
	require.NoError(t, err)
	idle := ccall.Direct(abs.addr, 0, 0, 0)
	silent, other, err := os.Pipe()
	require.NoError(t, err)
	defer silent.Close()
	defer other.Close()
	raw, err := silent.SyscallConn()
	require.NoError(t, err)

	d := &device{dead: make(chan struct{}), subscribers: map[*func(ibv.Event)]struct{}{}, queues: map[uintptr]func(int32){}}
	cq := &completionQueue{object: object{device: d}, poll: idle, arm: idle}
	cq.events.file = pollfile.File{File: silent, Raw: raw}
	d.setQueueHandler(cq.handle, cq.onAsync)
	d.Subscribe(func(ibv.Event) { assert.NoError(t, cq.Arm(), "subscribers hear first") })
	cq.events.fetch = func(uintptr) bool {
		d.removed()
		return false
	}

	ctx, cancel := context.WithTimeout(t.Context(), hangGuard)
	defer cancel()
	_, err = ibv.WaitCompletions(ctx, cq, make([]ibv.Completion, 1))
	require.ErrorIs(t, err, syscall.ENETDOWN)
}

func TestRejectionNamesAnUnusualReason(t *testing.T) {
	for status, want := range map[int32]string{
		rejectNoListener:           "connection refused$",
		rejectByProgram:            "connection refused$",
		-int32(syscall.ECONNRESET): "connection refused$",
		rejectStale:                "dial again",
		26:                         "reason 26",
	} {
		err := cmEvent{status: status, data: []byte("why")}.rejection()
		var rejection *ibv.RejectError
		require.ErrorAs(t, err, &rejection)
		assert.Equal(t, "why", string(rejection.PrivateData))
		assert.Regexp(t, want, err.Error())
	}
}
