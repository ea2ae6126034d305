package scale

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var rdmaCycles = flag.Int("rdma-cycles", 200, "dial cycles to run on an RDMA device")

func TestDialCyclesLeaveNothing(t *testing.T) {
	// The runtime and the C library map a little for each thread that they add.
	const runtimeMappings = 150
	testbed.Run(t, testbed.Kernel|testbed.Simulated|testbed.Switched|testbed.Variant, func(t *testing.T, n *testbed.Network) {
		cycles := 100000
		switch {
		case n.Is(testbed.Adapter):
			cycles = *rdmaCycles
		case race.Enabled || testing.Short():
			cycles = 5000
		}
		before := leakcheck.Take()
		// The first use loads the libraries, which stay.
		runCycles(t, n, 1)
		require.NoError(t, before.Restored())
		all, shared := mappings(t)

		runCycles(t, n, cycles)
		require.NoError(t, before.Restored())
		allAfter, sharedAfter := mappings(t)
		t.Logf("%d cycles: %d mappings before, %d after", cycles, all, allAfter)
		assert.LessOrEqual(t, sharedAfter, shared, "shared mappings")
		assert.LessOrEqual(t, allAfter, all+runtimeMappings)
	})
}

// runCycles dials, makes one round trip and closes, so many times.
func runCycles(t *testing.T, n *testbed.Network, cycles int) {
	const size = 64
	ln := n.Listener(t)
	defer ln.Close()
	served := testbed.Go(func() error {
		return inParallel(cycles, concurrentDials, func(int) error {
			conn, err := ln.Accept()
			if err != nil {
				return err
			}
			defer conn.Close()
			return echoOnce(conn, size)
		})
	})
	require.NoError(t, inParallel(cycles, concurrentDials, func(i int) error {
		conn, err := n.Dial(t.Context(), ln.Addr().String())
		if err != nil {
			return fmt.Errorf("cycle %d: %w", i, err)
		}
		defer conn.Close()
		return roundTrip(conn, uint64(i), size)
	}))
	require.NoError(t, testbed.Await(t, served))
}

// mappings counts the process's mappings, and those that it shares with a
// device or a peer.
func mappings(t *testing.T) (all, shared int) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		if all++; strings.HasSuffix(strings.Fields(line)[1], "s") {
			shared++
		}
	}
	return all, shared
}

func TestManySendersOneReceiver(t *testing.T) {
	const senders = 256
	testbed.Run(t, testbed.Kernel|testbed.Switched|testbed.Variant, func(t *testing.T, n *testbed.Network) {
		// More than a first window, where the device is fast enough.
		size := n.Scale(320 << 10)
		ln := n.Listener(t)
		conns := make([]net.Conn, 2*senders)
		for i := range senders {
			conns[2*i], conns[2*i+1] = n.Connect(t, ln), testbed.Accept(t, ln)
		}
		testbed.All(t, len(conns), func(i int) error {
			if i%2 == 0 {
				return sendStream(conns[i], uint64(i), size)
			}
			return receiveStream(conns[i], size)
		})
	})
}

func sendStream(conn net.Conn, seed uint64, size int) error {
	if err := binary.Write(conn, binary.LittleEndian, seed); err != nil {
		return err
	}
	if _, err := io.CopyN(conn, testbed.Stream(seed), int64(size)); err != nil {
		return err
	}
	return conn.(interface{ CloseWrite() error }).CloseWrite()
}

func receiveStream(conn net.Conn, size int) error {
	var seed uint64
	if err := binary.Read(conn, binary.LittleEndian, &seed); err != nil {
		return err
	}
	got, err := io.ReadAll(conn)
	if err == nil && !bytes.Equal(got, testbed.Bytes(seed, size)) {
		return fmt.Errorf("sender %d: %d bytes of %d, or wrong ones", seed/2, len(got), size)
	}
	return err
}
