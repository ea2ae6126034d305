// Package lockstep runs one test script in two guests. They keep in step through
// files in a folder that they share, which no fault on a wire can reach.
package lockstep

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// The guest that dials, and the one that listens.
const Client, Server = 1, 2

const (
	// hostVariable holds Client or Server.
	hostVariable = "RNET_TEST_GUEST"
	// folderVariable names the shared folder.
	folderVariable = "RNET_TEST_NOTES"
	// finished is the last note of a case, passed or failed.
	finished = "finished"
)

// InGuest reports whether a script of lab/ has started this process.
func InGuest() bool { return os.Getenv(hostVariable) != "" }

// OwnHost returns Client or Server.
func OwnHost() int {
	if os.Getenv(hostVariable) == "1" {
		return Client
	}
	return Server
}

// A Guest is one side's view of a case.
type Guest struct {
	*testing.T
	Host  int
	notes string
	// said and heard count notes by topic, so that a topic can come again.
	said, heard map[string]int
}

// Start returns once both guests have begun the case t.
func Start(t *testing.T) *Guest {
	g := &Guest{T: t, Host: OwnHost(), said: map[string]int{}, heard: map[string]int{}}
	g.notes = filepath.Join(os.Getenv(folderVariable), filepath.Base(t.Name()))
	// First in, so that it runs after the case's own repairs.
	t.Cleanup(func() { g.Tell(finished, "") })
	// The other guest may still be booting, or timing out in the last case.
	g.Tell("start", "")
	g.hearWithin("start", 3*testbed.Patience)
	return g
}

func (g *Guest) note(host int, topic string, number int) string {
	return fmt.Sprintf("%s.%d.%s.%d", g.notes, host, topic, number)
}

// Tell leaves a note for the other guest. The rename makes it appear whole.
func (g *Guest) Tell(topic, text string) {
	g.said[topic]++
	path := g.note(g.Host, topic, g.said[topic])
	require.NoError(g, os.WriteFile(path+".new", []byte(text), 0o644))
	require.NoError(g, os.Rename(path+".new", path))
}

// Hear waits for the other guest's next note on a topic.
func (g *Guest) Hear(topic string) string {
	g.Helper()
	return g.hearWithin(topic, testbed.Patience)
}

func (g *Guest) hearWithin(topic string, limit time.Duration) string {
	g.Helper()
	g.heard[topic]++
	other := Client + Server - g.Host
	for start := time.Now(); time.Since(start) < limit; time.Sleep(25 * time.Millisecond) {
		_, unfinished := os.Stat(g.note(other, finished, 1))
		if text, err := os.ReadFile(g.note(other, topic, g.heard[topic])); err == nil {
			return string(text)
		}
		if unfinished == nil {
			g.Fatalf("guest %d left the case before %q: its own log says why", other, topic)
		}
	}
	g.Fatalf("guest %d has not reached %q after %v", other, topic, limit)
	return ""
}

// Meet returns once both guests have come this far.
func (g *Guest) Meet(topic string) {
	g.Helper()
	g.Tell(topic, "")
	g.Hear(topic)
}

// Command runs a command, given as words between spaces, and returns its output.
func (g *Guest) Command(command string) string {
	g.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	words := strings.Fields(command)
	output, err := exec.CommandContext(ctx, words[0], words[1:]...).CombinedOutput()
	require.NoError(g, err, "%s: %s", command, output)
	return string(output)
}

// Change runs a command, and returns a function that undoes it. That happens at
// the end of the case at the latest.
func (g *Guest) Change(command string, undo ...string) (restore func()) {
	g.Helper()
	g.Command(command)
	restored := false
	restore = func() {
		if !restored {
			restored = true
			for _, step := range undo {
				g.Command(step)
			}
		}
	}
	g.Cleanup(restore)
	return restore
}
