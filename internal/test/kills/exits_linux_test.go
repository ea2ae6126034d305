package kills

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func rounds(full int) int {
	if race.Enabled || testing.Short() {
		return full / 5
	}
	return full
}

// connectToWriter starts a peer that dials or listens, and returns the reader's end.
func connectToWriter(t *testing.T, p plan, dials bool) (net.Conn, *child.Process) {
	var conn net.Conn
	var writer *child.Process
	var err error
	if dials {
		ln, listenErr := rnet.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, listenErr)
		defer ln.Close()
		p.Address = ln.Addr().String()
		writer = startPeer(t, p)
		require.NoError(t, ln.(rnet.Listener).SetDeadline(time.Now().Add(testbed.Patience)))
		conn, err = ln.Accept()
	} else {
		writer = startPeer(t, p)
		conn, err = (&rnet.Dialer{NegotiationTimeout: testbed.Patience}).Dial("tcp", hear[string](t, writer))
	}
	require.NoError(t, err)
	require.NoError(t, p.followToPath(conn))
	return conn, writer
}

func TestExitWithoutCloseGivesTheBytesThenEOF(t *testing.T) {
	// Either carrier holds so much for a reader that has yet to read.
	const heldUnread = 32 << 10
	for start, moved := range map[string]bool{"Fresh": false, "OnPath": true} {
		for _, size := range []int{1, 100, 4096, heldUnread, 300_000, 5 << 20} {
			t.Run(fmt.Sprint(start, "/", size), func(t *testing.T) {
				for round := range rounds(40) {
					dials, readsLate := round&1 == 0, round&2 == 0 && size <= heldUnread
					p := plan{Moved: moved, Seed: *seed + uint64(round), Size: size}
					if round&4 == 0 {
						p.Chunk = size
					}
					conn, writer := connectToWriter(t, p, dials)
					if readsLate {
						require.NoError(t, writer.Close())
					}
					got, err := readPrefix(conn, p.Seed, func(int) {})
					stats, _ := rnet.StatsOf(conn)
					assert.NoError(t, conn.Close())
					if !readsLate {
						require.NoError(t, writer.Close())
					}
					require.NoError(t, err, "round %d, after %d bytes: %+v", round, got, stats)
					require.Equal(t, size, got, "EOF in round %d: %+v", round, stats)
				}
			})
		}
	}
}

func TestKilledWriterLeavesNoFalseEOF(t *testing.T) {
	tally := filepath.Join(t.TempDir(), "tally")
	var ends, resets, tookPath int
	for round := range rounds(400) {
		require.NoError(t, os.WriteFile(tally, make([]byte, tallySize), 0o600))
		p := plan{Moved: round&1 == 0, Seed: *seed + uint64(round), Size: math.MaxInt, Tally: tally}
		conn, writer := connectToWriter(t, p, round&2 == 0)

		// The kill follows a count of bytes by a random time. Half the readers
		// wait for it, so that the writer dies against a full window.
		dice := rand.New(rand.NewPCG(p.Seed, 1))
		due, delay := dice.IntN(1<<dice.IntN(22)), time.Duration(dice.Int64N(int64(4*time.Millisecond)))>>dice.IntN(6)
		kill := sync.OnceFunc(func() {
			if round&4 == 0 {
				time.AfterFunc(delay, writer.Kill)
				return
			}
			time.Sleep(delay)
			writer.Kill()
		})
		got, err := readPrefix(conn, p.Seed, func(total int) {
			if total > due {
				kill()
			}
		})
		stats, _ := rnet.StatsOf(conn)
		_ = conn.Close()
		require.EqualError(t, writer.Close(), "signal: killed", "round %d ended after %d bytes with %v", round, got, err)
		count, readErr := os.ReadFile(tally)
		require.NoError(t, readErr)
		written := int(binary.NativeEndian.Uint64(count))
		require.LessOrEqual(t, got, written+maxRandomChunk, "more than one Write is missing from the tally")
		if stats.BytesReceived > stats.TCPBytesReceived {
			tookPath++
		}
		if err == nil {
			ends++
			require.GreaterOrEqual(t, got, written, "EOF short of the Writes in round %d: %+v", round, stats)
		} else {
			resets++
			require.ErrorIs(t, err, syscall.ECONNRESET, "round %d: %+v", round, stats)
		}
	}
	t.Logf("%d kills gave EOF and %d a reset; %d had taken the path", ends, resets, tookPath)
	assert.NotZero(t, ends)
	assert.NotZero(t, tookPath)
}
