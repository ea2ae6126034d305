//go:build programs && linux

package install

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// released speaks version 1 of the protocol.
const released = "dd4046e"

// hangGuard is far shorter than the waits that testdata/peer allows.
const hangGuard = time.Minute

// A build is testdata/peer, linked with one version.
type build struct {
	peer string
	// Its dial to the other version gives this reason, and an error that matches mismatch.
	reason, mismatch string
}

// shm's own versions are the first that two ends compare. Which of them a host
// speaks depends on its overcommit mode.
const newDialsOld = "connection refused: no common protocol version: this end speaks [34] to 4, the peer 1 to 1"

func buildTree(t *testing.T, tree, reason, mismatch string) build {
	b := build{filepath.Join(t.TempDir(), "peer"), reason, mismatch}
	source, err := filepath.Abs("testdata/peer/main.go")
	require.NoError(t, err)
	shell{tree, []string{"GOWORK=off"}}.run(t, "go", "build", "-o", b.peer, source)
	return b
}

func extractRelease(t *testing.T) (tree string) {
	tree, archive := t.TempDir(), filepath.Join(t.TempDir(), "release.tar")
	shell{dir: checkout}.run(t, "git", "archive", "-o", archive, released)
	shell{dir: tree}.run(t, "tar", "-xf", archive)
	return tree
}

// An outcome is what testdata/peer prints of a connection.
type outcome struct{ Type, Transport, Reason, Why, Received, Error string }

// start runs a program until the test ends, and returns its output.
func start(t *testing.T, program string, args ...string) *json.Decoder {
	ctx, cancel := context.WithTimeout(context.Background(), hangGuard)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "RNET_TRANSPORTS=shm,tcp"), t.Output()
	t.Cleanup(func() { cancel(); _ = cmd.Wait() })
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	return json.NewDecoder(out)
}

func next[T string | outcome](t *testing.T, out *json.Decoder) (value T) {
	t.Helper()
	require.NoError(t, out.Decode(&value))
	return value
}

func TestInstalledReleaseMeetsThisTree(t *testing.T) {
	old := buildTree(t, extractRelease(t), "failed", "shm peer speaks versions [34] to [34], and this end 1 to 1")
	current := buildTree(t, checkout, "refused", newDialsOld)
	for name, ends := range map[string]struct{ dialer, listener build }{
		"old dials new": {old, current}, "new dials old": {current, old},
	} {
		// A wait for the offer's answer would outlast the test. Any other that ran out
		// would change a reason, or leave a wrapper that still expects the peer's proof.
		t.Run(name+"/tcp", func(t *testing.T) {
			listener := start(t, ends.listener.peer, "listen", "tcp")
			dialer := start(t, ends.dialer.peer, "dial", "tcp", next[string](t, listener))
			for range 2 {
				dialed, accepted := next[outcome](t, dialer), next[outcome](t, listener)
				assert.Regexp(t, ends.dialer.mismatch, dialed.Why)
				assert.Equal(t, outcome{"*net.TCPConn", "tcp", ends.dialer.reason, dialed.Why, "from the listener", ""}, dialed)
				assert.Equal(t, outcome{"*net.TCPConn", "tcp", "unannounced", accepted.Why, "from the dialer", ""}, accepted)
			}
		})

		t.Run(name+"/shm", func(t *testing.T) {
			address := next[string](t, start(t, ends.listener.peer, "listen", "shm"))
			assert.Regexp(t, ends.dialer.mismatch, next[outcome](t, start(t, ends.dialer.peer, "dial", "shm", address)).Error)
		})
	}

	command := filepath.Join(t.TempDir(), "rnet")
	shell{dir: checkout}.run(t, "go", "build", "-buildvcs=false", "-o", command, "./cmd/rnet")
	for _, network := range []string{"tcp", "shm"} {
		t.Run("doctor/"+network, func(t *testing.T) {
			address := next[string](t, start(t, old.peer, "listen", network))
			var report struct {
				Findings []struct {
					Detail string
					Fix    []string
				}
			}
			require.NoError(t, start(t, command, "doctor", "-json", network+"://"+address).Decode(&report))
			dial := report.Findings[len(report.Findings)-1]
			assert.Regexp(t, newDialsOld, dial.Detail)
			assert.Contains(t, strings.Join(dial.Fix, "\n"), "upgrade the end with the lower protocol version")
		})
	}
}
