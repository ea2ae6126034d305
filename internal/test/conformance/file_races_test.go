//go:build linux

package conformance

import (
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestFileAfterThePeersClose(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		require.NoError(t, client.Close())
		expectEOF(t, server)
		time.Sleep(10 * moment)
		expectEOF(t, takeFile(t, server))
	})
}

func TestFileAfterAHeaderAndThePeersEnd(t *testing.T) {
	for name, end := range map[string]func(rnet.Conn) error{"CloseWrite": rnet.Conn.CloseWrite, "Close": rnet.Conn.Close} {
		t.Run(name, func(t *testing.T) {
			steady(t, func(t *testing.T, n *testbed.Network) {
				client, server := pair(t, n)
				send(t, client, "head body")
				require.NoError(t, end(client))
				time.Sleep(moment)
				expect(t, server, "head ")
				time.Sleep(moment)
				expectAll(t, takeFile(t, server), []byte("body"))
			})
		})
	}
}

func TestFileWhileARawFunctionRuns(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		_, server := pair(t, n)
		var taken <-chan error
		require.NoError(t, rawOf(t, server).Read(func(uintptr) bool {
			taken = testbed.Go(func() error {
				file, err := server.(filer).File()
				return errors.Join(err, file.Close())
			})
			select {
			case err := <-taken:
				assert.NoError(t, err)
			case <-time.After(hang):
				t.Error("File waits for the function, which may be its caller")
			}
			return true
		}))
	})
}

func TestFileDuringASendLoan(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		lent, err := rnet.Lending(server).Borrow()
		require.NoError(t, err)
		takeFile(t, server)
		time.Sleep(20 * moment)
		require.NoError(t, errOf(lent.Commit(copy(lent.Bytes, "lent"))))
		expect(t, client, "lent")
	})
}

func TestBothEndsCallFileAtOnce(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		for range n.Scale(48) {
			client, server := pair(t, n)
			warm(t, n, client, server)
			var other *os.File
			taken := testbed.Go(func() (err error) { other, err = client.(filer).File(); return err })
			file := takeFile(t, server)
			require.NoError(t, testbed.Await(t, taken))
			send(t, file, "a")
			send(t, other, "b")
			expect(t, other, "a")
			expect(t, file, "b")
			require.NoError(t, errors.Join(other.Close(), file.Close(), client.Close(), server.Close()))
		}
	})
}

func TestFileWithTwoBlockedReads(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		exchange(t, client, server)
		blockRead(t, server)
		blockRead(t, server)
		select {
		case err := <-testbed.Go(func() error {
			file, err := server.(filer).File()
			return errors.Join(err, file.Close())
		}):
			require.NoError(t, err)
		case <-time.After(hang):
			t.Error("File waits for the peer to write")
		}
	})
}

func TestCloseAfterFileKeepsWhatARawWriteCounted(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		require.NoError(t, server.SetWriteBuffer(16<<10))
		require.NoError(t, client.SetReadBuffer(16<<10))
		var total int
		written := testbed.Go(func() error {
			for raw := (rawStream{rawOf(t, server)}); ; {
				count, err := raw.Write(make([]byte, 200_000))
				if total += count; err != nil {
					return err
				}
			}
		})
		time.Sleep(20 * moment)
		require.NoError(t, takeFile(t, server).Close())
		closed := testbed.Go(server.Close)
		require.Error(t, testbed.Await(t, written))
		got, err := io.ReadAll(client)
		require.NoError(t, errors.Join(err, testbed.Await(t, closed)))
		require.Equal(t, total, len(got)) //nolint:testifylint // too long to print
	})
}

// Every Write has returned. Whoever has the file is slow to start reading.
func TestCloseAfterThePeersFile(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		require.NoError(t, client.SetWriteBuffer(16<<10))
		total := fill(t, client)
		file := takeFile(t, server)
		assert.NoError(t, client.Close(), "with %d bytes written", total)
		expectAll(t, file, testbed.Bytes(fillSeed, total))
	})
}

// Close comes between the peer's GONE and its disconnect.
func TestCloseJustAfterThePeersFileResetsNothing(t *testing.T) {
	testbed.Run(t, testbed.Bare|testbed.Simulated|testbed.Kernel, func(t *testing.T, n *testbed.Network) {
		data := testbed.Bytes(5, 200_000)
		for round := range n.Scale(100) {
			client, server := pair(t, n)
			warm(t, n, client, server)
			require.NoError(t, write(client, data))
			file := takeFile(t, server)
			require.NoError(t, client.Close())
			got, err := io.ReadAll(file)
			require.NoError(t, err, "round %d, after %d bytes", round, len(got))
			requireSame(t, data, got)
			require.NoError(t, errors.Join(file.Close(), server.Close()))
		}
	})
}
