package survive

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/twohosts/lockstep"
)

const (
	client, server = lockstep.Client, lockstep.Server
	// patience bounds a wait for what must happen. The other guest waits longer for this one.
	patience = 30 * time.Second
	// roleVariable makes the test binary a child: "ROLE ARGUMENT".
	roleVariable = "RNET_TEST_ROLE"
)

// cases run in this order in both guests.
var cases = []struct {
	name string
	play func(*guest)
}{
	{"Spread", spread}, // first, since a port that has failed is left out of spreading for a minute
	{"LargePacketsDropped", largePacketsDropped},
	{"Exits", exits},
	{"ManagementCut", managementCut},
	{"Faults", faults},
}

var roles = map[string]func(argument string) error{"dial": dialOnce, "reply": replyAndExit}

func TestMain(m *testing.M) {
	role, argument, isChild := strings.Cut(os.Getenv(roleVariable), " ")
	if !isChild {
		leakcheck.Main(m)
	}
	if err := roles[role](argument); err != nil {
		fmt.Fprintf(os.Stderr, "child %s: %v\n", role, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func TestSurvival(t *testing.T) {
	if !lockstep.InGuest() {
		t.Skip("runs in the guests of lab/test-survival")
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			g := &guest{Guest: lockstep.Start(t), journal: openJournal()}
			defer func() {
				if t.Failed() {
					t.Logf("the library's log:\n%s", g.journal.take())
				}
			}()
			c.play(g)
		})
	}
}

type guest struct {
	*lockstep.Guest
	journal *journal
}

// report logs a line that lab/test-survival repeats at its end.
func (g *guest) report(format string, args ...any) {
	g.Helper()
	g.Logf("REPORT "+format, args...)
}

func (g *guest) listen(address string) net.Listener {
	g.Helper()
	ln, err := (&rnet.ListenConfig{FabricAddr: fabricAddr}).Listen(g.Context(), "tcp", net.JoinHostPort(address, "0"))
	require.NoError(g, err)
	g.Cleanup(func() { _ = ln.Close() })
	g.Tell("address", ln.Addr().String())
	return ln
}

func (g *guest) startChild(role, argument string) *child.Process {
	g.Helper()
	process, err := child.Start(child.Command(roleVariable + "=" + role + " " + argument))
	require.NoError(g, err)
	g.Cleanup(func() {
		process.Kill()
		_ = process.Close()
	})
	return process
}

func rounded(d time.Duration) time.Duration { return d.Round(10 * time.Millisecond) }
