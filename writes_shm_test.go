//go:build linux

package rnet_test

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

func TestShortWritesDoNotCutIntoALongOne(t *testing.T) {
	const long, count = 96 << 10, 400
	client, server := connectOver(t, rnet.SHM)
	var done atomic.Bool
	var writers sync.WaitGroup
	writers.Go(func() {
		defer done.Store(true)
		for message := range count {
			assert.NoError(t, errOf(client.Write([]byte("s"))))
			assert.NoError(t, errOf(client.Write(bytes.Repeat([]byte{byte(message % 100)}, long))))
		}
	})
	writers.Go(func() {
		for !done.Load() && assert.NoError(t, errOf(client.Write([]byte("s")))) {
		}
	})
	go func() {
		writers.Wait()
		_ = client.Close()
	}()
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	for message := range count {
		var whole bool
		got, whole = bytes.CutPrefix(bytes.TrimLeft(got, "s"), bytes.Repeat([]byte{byte(message % 100)}, long))
		require.True(t, whole, "message %d", message)
	}
}
