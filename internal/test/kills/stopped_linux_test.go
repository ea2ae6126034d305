package kills

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/child"
)

func TestStoppedPeerTakesWhatTCPWould(t *testing.T) {
	const smallWrites, small, bulk = 100_000, 10, 64 << 10
	onTCP := writeToStoppedPeer(t, plan{Plain: true, Chunk: bulk, Fills: true, Closes: true})
	for name, load := range map[string]plan{
		"SmallWrites": {Chunk: small, Size: smallWrites * small},
		"Bulk":        {Chunk: bulk, Size: onTCP / 2, Fills: true},
	} {
		for start, moved := range map[string]bool{"Fresh": false, "OnPath": true} {
			for ending, p := range map[string]plan{"Close": {Closes: true, Stays: true}, "CloseAndExit": {Closes: true}, "Exit": {}} {
				p.Chunk, p.Size, p.Fills, p.Moved = load.Chunk, load.Size, load.Fills, moved
				t.Run(name+"/"+start+"/"+ending, func(t *testing.T) {
					t.Parallel()
					t.Logf("took %d bytes; kernel TCP took %d in bulk", writeToStoppedPeer(t, p), onTCP)
				})
			}
		}
	}
}

// writeToStoppedPeer returns how many bytes the Writes took. All must arrive, then EOF.
func writeToStoppedPeer(t *testing.T, p plan) int {
	p.Seed, p.Waits = *seed, true
	reader := startPeer(t, plan{Reads: true, Plain: p.Plain, Moved: p.Moved, Seed: p.Seed})
	p.Address = hear[string](t, reader)
	writer := startPeer(t, p)
	hear[bool](t, writer)
	require.NoError(t, suspend(reader.Cmd.Process))
	require.NoError(t, child.Send(writer.Channel, true))
	written := hear[int](t, writer)
	if !p.Stays {
		require.NoError(t, writer.Close())
	}
	require.NoError(t, reader.Cmd.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, delivery{Bytes: written}, hear[delivery](t, reader))
	return written
}
