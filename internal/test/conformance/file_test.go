//go:build linux

package conformance

import (
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

type filer interface{ File() (*os.File, error) }

func takeFile(t *testing.T, c net.Conn) *os.File {
	t.Helper()
	require.Implements(t, (*filer)(nil), c)
	file, err := c.(filer).File()
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

// The server echoes the start of an upload, and cat the rest. Both directions have bytes unread.
func childContinuesTheStream(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		data := testbed.Bytes(10, n.Scale(16<<20))
		const echoed, early = 10_001, 60_000
		require.NoError(t, write(client, data[:early]))
		handedOver := make(chan struct{})
		written := testbed.Go(func() error {
			err := write(client, data[early:])
			<-handedOver
			return errors.Join(err, client.CloseWrite())
		})
		require.NoError(t, errOf(io.CopyN(struct{ io.Writer }{server}, server, echoed)))

		file := takeFile(t, server)
		close(handedOver)
		cat := exec.CommandContext(t.Context(), "cat")
		cat.Stdin, cat.Stdout, cat.Stderr = file, file, os.Stderr
		file.Fd() // which makes it block
		require.NoError(t, errors.Join(cat.Start(), file.Close(), server.Close()))
		expectAll(t, client, data)
		require.NoError(t, errors.Join(testbed.Await(t, written), cat.Wait()))
		assert.Equal(t, rnet.TCP, rnet.TransportOf(server))
	})
}

func fileLeavesTheConnectionWorking(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		read := blockRead(t, server)
		total := fill(t, server)
		file := testbed.Go(func() error {
			file, err := server.(filer).File()
			if err == nil {
				err = file.Close()
			}
			return err
		})
		require.NoError(t, testbed.Await(t, file))
		expect(t, client, string(testbed.Bytes(fillSeed, total)))
		send(t, client, "x")
		require.NoError(t, testbed.Await(t, read))

		second := takeFile(t, server)
		send(t, client, "abc")
		expect(t, server, "a")
		expect(t, second, "b")
		expect(t, server, "c")
		send(t, server, "1")
		send(t, second, "2")
		require.NoError(t, server.CloseWrite())
		expectAll(t, client, []byte("12"))
		if n.Is(testbed.Anchored) {
			assert.ErrorContains(t, rnet.FallbackReason(server), "taken the connection's descriptor")
		}
	})
}

func fileAfterThePeersEnd(t *testing.T, n *testbed.Network) {
	t.Run("all read", func(t *testing.T) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		require.NoError(t, client.CloseWrite())
		expectEOF(t, server)
		file := takeFile(t, server)
		expectEOF(t, file)
		send(t, file, "answer")
		require.NoError(t, errors.Join(file.Close(), server.Close()))
		expectAll(t, client, []byte("answer"))
	})
	t.Run("unread on TCP", func(t *testing.T) {
		client, server := pair(t, n)
		send(t, client, "head body")
		require.NoError(t, client.CloseWrite())
		file := takeFile(t, server)
		expectAll(t, file, []byte("head body"))
	})
	t.Run("unread on the path", func(t *testing.T) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		send(t, client, "request")
		require.NoError(t, client.CloseWrite())
		// A peer that has sent TCP's FIN can send nothing again. The bytes are not lost either way.
		var from io.ReadWriter = server
		if file, err := server.(filer).File(); err == nil {
			from = file
			defer file.Close()
		} else {
			require.True(t, n.Is(testbed.Anchored))
			require.ErrorContains(t, err, "can no longer send them again")
		}
		expectAll(t, from, []byte("request"))
		send(t, from, "answer")
		expect(t, client, "answer")
	})
}

func bothEndsTakeTheirFiles(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		send(t, client, "unread")
		first := takeFile(t, server)
		send(t, first, "plain")
		second := takeFile(t, client)
		require.NoError(t, errors.Join(client.Close(), server.Close()))
		expect(t, first, "unread")
		expect(t, second, "plain")
		require.NoError(t, second.Close())
		expectEOF(t, first)
	})
}
