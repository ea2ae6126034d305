//go:build linux

package main

import (
	"context"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/usage"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) {
	serveIfChild()
	leakcheck.Main(m)
}

// The run is too short for a verdict on growth, which would depend on timing.
func TestShortRun(t *testing.T) {
	for _, network := range []string{"shm", "tcp"} {
		t.Run(network, func(t *testing.T) {
			t.Setenv("RNET_TRANSPORTS", network)
			o, err := parseOptions([]string{"-time", "1s", "-every", "500ms", "-rate", "500", "-net", network}, io.Discard)
			require.NoError(t, err)
			var out strings.Builder
			require.NoError(t, soak(o, &out))
			assert.Regexp(t, `(?m)^done: ([1-9]\d* [a-z-]+, ){6}\d+ MiB checked; dialed \d+ on `+network+`$`, out.String())
			assert.Equal(t, 2, strings.Count(out.String(), "  server: heap "))
			assert.Contains(t, out.String(), "growth not judged")
		})
	}
}

func TestWrongEchoFailsTheLoad(t *testing.T) {
	l := startLoad([]job{{"faulty", 2, func(_ context.Context, payload []byte) ([]byte, error) {
		return append([]byte{^payload[0]}, payload[1:]...), nil
	}}}, 1)
	assert.ErrorContains(t, l.stop(), "that came back differ")
}

func TestSampleSeesWhatIsHeld(t *testing.T) {
	const files, heap = 100, 8 * mib
	for range files {
		file, err := os.Open(os.DevNull)
		require.NoError(t, err)
		defer file.Close()
	}
	held := strings.Repeat("x", heap)
	s, err := takeSample()
	require.NoError(t, err)
	assert.Greater(t, s.Descriptors, int64(files))
	assert.Greater(t, s.Heap, int64(strings.Count(held, "x")))
	assert.Positive(t, s.Resident)
}

func TestCheckFlat(t *testing.T) {
	series := func(at func(minute int64) usage.Held) (samples []sample) {
		for minute := range int64(20) {
			samples = append(samples, sample{Held: at(minute)})
		}
		return samples
	}
	warming := series(func(m int64) usage.Held { return usage.Held{Resident: min(m, 5) * 50 * mib} })
	assert.NoError(t, checkFlat("client", warming))
	warming[19].Descriptors = 100
	assert.NoError(t, checkFlat("client", warming), "one spike is no leak")

	for gauge, leak := range map[string]func(int64) usage.Held{
		"heap":        func(m int64) usage.Held { return usage.Held{Heap: m * mib / 8} },
		"resident":    func(m int64) usage.Held { return usage.Held{Resident: m * mib} },
		"goroutines":  func(m int64) usage.Held { return usage.Held{Goroutines: m} },
		"descriptors": func(m int64) usage.Held { return usage.Held{Descriptors: m} },
	} {
		assert.ErrorContains(t, checkFlat("server", series(leak)), "the server's "+gauge)
	}
}

func TestBadOptions(t *testing.T) {
	for _, args := range []string{"-net udp", "-time 0", "-every -1s", "-rate 0", "-rate 2000000", "-addr 0.0.0.0"} {
		_, err := parseOptions(strings.Fields(args), io.Discard)
		assert.ErrorContains(t, err, strings.Fields(args)[0])
	}
}
