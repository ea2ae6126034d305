//go:build programs && linux

package unedited

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

var keep = flag.String("keep", "", "build the programs into this folder and leave them there")

// A build is a way to compile a program.
type build string

const plain, withRnet build = "plain", "rnet"

var builds = []build{plain, withRnet}

// binVariable tells a test that runs again, or in a guest, where its programs are.
const binVariable = "RNET_TEST_BIN"

// packages are those of the programs, as the module in the folder programs names them.
var packages = map[string]string{
	"nats-server": "github.com/nats-io/nats-server/v2",
	"etcd":        "go.etcd.io/etcd/server/v3",
	"caddy":       "github.com/caddyserver/caddy/v2/cmd/caddy",
	"grpc.test":   "google.golang.org/grpc/test",
	"natsclient":  "./natsclient",
	"etcdclient":  "./etcdclient",
	"webclient":   "./webclient",
}

func (b build) path(program string) string {
	return filepath.Join(os.Getenv(binVariable), string(b), program)
}

// buildAll builds each program in both ways, and returns the folder for binVariable.
func buildAll(t *testing.T, programs []string) string {
	bin := t.TempDir()
	if *keep != "" {
		var err error
		bin, err = filepath.Abs(*keep)
		require.NoError(t, err)
	}
	run := func(cmd *exec.Cmd) {
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%v: %s", cmd, output)
	}
	rnet := filepath.Join(bin, "rnet-command")
	run(exec.CommandContext(t.Context(), "go", "build", "-o", rnet, "github.com/rsock-go/rnet/cmd/rnet"))
	for b, tool := range map[build][]string{plain: {"go"}, withRnet: {rnet, "go"}} {
		for _, program := range programs {
			verb := []string{"build"}
			if filepath.Ext(program) == ".test" {
				verb = []string{"test", "-c", "-vet=off"}
			}
			cmd := exec.CommandContext(t.Context(), tool[0], tool[1:]...)
			cmd.Args = append(append(cmd.Args, verb...), "-ldflags=-s", "-o", filepath.Join(bin, string(b), program), packages[program])
			cmd.Dir = "programs"
			cmd.Env = append(cmd.Environ(), "GOWORK=off")
			run(cmd)
		}
	}
	return bin
}
