//go:build linux

package rnet_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

// A change to a loan after its Commit shows at the peer only if nothing was copied.
func TestLoanOnShmIsThePeersBuffer(t *testing.T) {
	client, server := connectOver(t, rnet.SHM)
	out, err := rnet.Lending(client).Borrow()
	require.NoError(t, err)
	require.NoError(t, errOf(out.Commit(len(out.Bytes))))
	in, err := rnet.Lending(server).Peek()
	require.NoError(t, err)
	defer func() { require.NoError(t, in.Release(0)) }()
	for _, b := range []byte{1, 2} {
		out.Bytes[0] = b
		require.Equal(t, b, in.Bytes[0])
	}
}

func TestLoanOnShmKeepsItsBytesPastTheEnd(t *testing.T) {
	client, server := connectOver(t, rnet.SHM)
	out, err := rnet.Lending(client).Borrow()
	require.NoError(t, err)
	want := bytes.Repeat([]byte{7}, len(out.Bytes))
	copy(out.Bytes, want)
	require.NoError(t, errOf(client.Write(make([]byte, 100<<10))))
	require.NoError(t, errOf(io.ReadFull(server, make([]byte, 100<<10))))
	require.NoError(t, server.Close())
	require.NoError(t, client.Close())
	require.Equal(t, want, out.Bytes)
	require.Error(t, errOf(out.Commit(len(want))))
}
