package twohosts

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// catCommand sends a file from the client to the server with rnet cat.
func catCommand(g *guest) {
	const size = 8 << 20
	hash := sha256.New()
	if g.Host == client {
		address := "rdma://" + net.JoinHostPort(os.Getenv("RDMA_PEER"), g.Hear("port"))
		cat := exec.CommandContext(g.Context(), "rnet", "cat", address)
		cat.Stdin = io.TeeReader(io.LimitReader(testbed.Stream(client), size), hash)
		output, err := cat.CombinedOutput()
		require.NoError(g, err, "%s", output)
	} else {
		cat := exec.CommandContext(g.Context(), "rnet", "cat", "-listen", "rdma://"+ownAnyPort())
		cat.Stdout = hash
		stderr, err := cat.StderrPipe()
		require.NoError(g, err)
		require.NoError(g, cat.Start())
		log := bufio.NewReader(stderr)
		announcement, _ := log.ReadString('\n')
		require.Contains(g, announcement, "msg=listening")
		g.Tell("port", strings.TrimSpace(announcement[strings.LastIndex(announcement, ":")+1:]))
		rest, _ := io.ReadAll(log)
		require.NoError(g, cat.Wait(), "%s", rest)
	}
	sum := fmt.Sprintf("%x", hash.Sum(nil))
	g.Tell("hash", sum)
	require.Equal(g, sum, g.Hear("hash"))
}
