//go:build linux

package conformance

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestNettest(t *testing.T) {
	testbed.Run(t, testbed.DataOnly, func(t *testing.T, n *testbed.Network) {
		ln := n.Listener(t)
		nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
			if client, err = n.Dial(t.Context(), ln.Addr().String()); err != nil {
				return nil, nil, nil, err
			}
			if server, err = ln.Accept(); err != nil {
				return nil, nil, nil, errors.Join(err, client.Close())
			}
			return patient(client), patient(server), func() { _, _ = client.Close(), server.Close() }, nil
		})
	})
}

func TestBulkBothWays(t *testing.T) {
	testbed.Run(t, 0, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		transferBothWays(t, client, server, n.Scale(64<<20))
	})
}

// TestSlowReader holds the writer at its limits of credit and window, which is
// where a send would find no receive posted.
func TestSlowReader(t *testing.T) {
	testbed.Run(t, 0, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		data := testbed.Bytes(13, max(600_000, n.Scale(2<<20)))
		written := testbed.Go(func() error {
			defer client.Close()
			for piece := range slices.Chunk(data, 701) {
				if err := write(client, piece); err != nil {
					return err
				}
			}
			return nil
		})
		for piece := range slices.Chunk(data, 300_000) {
			time.Sleep(moment)
			expect(t, server, string(piece))
		}
		expectEOF(t, server)
		require.NoError(t, testbed.Await(t, written))
	})
}

// transferBothWays sends size bytes in each direction at once and compares
// their hashes.
func transferBothWays(t *testing.T, a, b rnet.Conn, size int) {
	t.Helper()
	ends := [2]rnet.Conn{a, b}
	var sent, received [2][]byte
	testbed.All(t, 4, func(i int) (err error) {
		end, seed := i/2, uint64(i)
		if i%2 == 0 {
			sent[end], err = copyInOddPieces(ends[end], io.LimitReader(testbed.Stream(seed), int64(size)), seed)
			err = errors.Join(err, ends[end].CloseWrite())
		} else {
			received[end], err = copyInOddPieces(io.Discard, ends[end], seed)
		}
		if err != nil {
			t.Error(err)
			_, _ = a.Close(), b.Close()
		}
		return err
	})
	assert.Equal(t, sent[0], received[1])
	assert.Equal(t, sent[1], received[0])
}

// copyInOddPieces moves pieces of 1 B to 512 KiB, and returns their hash.
func copyInOddPieces(to io.Writer, from io.Reader, seed uint64) ([]byte, error) {
	const largestShift = 19
	random, hash, buf := rand.New(rand.NewPCG(seed, 0)), sha256.New(), make([]byte, 1<<largestShift)
	for {
		size := random.IntN(2<<random.IntN(largestShift)) | 1
		count, err := from.Read(buf[:size])
		if errors.Is(err, io.EOF) {
			return hash.Sum(nil), nil
		}
		if err != nil {
			return nil, err
		}
		if count == 0 {
			return nil, io.ErrNoProgress
		}
		hash.Write(buf[:count])
		if err := write(to, buf[:count]); err != nil {
			return nil, err
		}
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	testbed.Run(t, testbed.Simulated|testbed.Adapter, func(t *testing.T, n *testbed.Network) {
		for _, size := range []int{64, 2 << 10, 128 << 10} {
			client, server := pair(t, n)
			echoed := testbed.Go(func() error {
				for buf := make([]byte, size); ; {
					if _, err := io.ReadFull(server, buf); err != nil {
						return err
					}
					if err := write(server, buf); err != nil {
						return err
					}
				}
			})
			buf := make([]byte, size)
			var failure error
			roundTrip := func() {
				failure = cmp.Or(failure, write(client, buf), errOf(io.ReadFull(client, buf)))
			}
			for range 200 {
				roundTrip()
			}
			assert.Zero(t, testing.AllocsPerRun(500, roundTrip), "allocations in a round trip of %d bytes", size)
			require.NoError(t, failure)
			require.NoError(t, client.Close())
			require.ErrorIs(t, testbed.Await(t, echoed), io.EOF)
		}
	})
}
