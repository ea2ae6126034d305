//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var scriptCount = flag.Int("scripts", 100, "how many seeds TestSameAsKernelTCP tries")

// TestSameAsKernelTCP plays seeded scripts on kernel TCP and on each network,
// and compares every step's bytes and class of error.
func TestSameAsKernelTCP(t *testing.T) {
	kernel := testbed.KernelTCP(t)
	kernelListener := kernel.Listener(t)
	oracle := map[int][]string{}
	// Kernel TCP is in the run too, to show that the scripts are determined.
	testbed.Run(t, testbed.DataOnly, func(t *testing.T, n *testbed.Network) {
		ln := n.Listener(t)
		for seed := range min(*scriptCount, 4*n.Scale(*scriptCount)) {
			script := newScript(uint64(seed))
			if oracle[seed] == nil {
				oracle[seed] = play(t, kernel, kernelListener, script)
			}
			require.Equal(t, oracle[seed], play(t, n, ln, script), "seed %d", seed)
		}
	})
}

// A player is one end, with the stream it writes and the one it should read.
type player struct {
	conn          rnet.Conn
	output, input []byte
}

func play(t *testing.T, n *testbed.Network, ln net.Listener, script []step) []string {
	var sizes [2]int
	for _, s := range script {
		if s.action == actWrite {
			sizes[s.end] += s.size
		}
	}
	up, down := testbed.Bytes(14, sizes[0]), testbed.Bytes(15, sizes[1])
	players := [2]player{{asTCP(t, n.Connect(t, ln)), up, down}, {asTCP(t, testbed.Accept(t, ln)), down, up}}
	defer players[0].conn.Close()
	defer players[1].conn.Close()
	var trace []string
	for _, s := range script {
		trace = append(trace, fmt.Sprintf("%v: %s", s, players[s.end].do(s)))
	}
	return trace
}

func (p *player) do(s step) string {
	deadline := never
	if s.expired {
		deadline = longAgo
	}
	switch s.action {
	case actWrite:
		count, err := p.conn.Write(p.output[:s.size])
		p.output = p.output[count:]
		return fmt.Sprintf("%d bytes, %s", count, classOf(err))
	case actWriteUntilErr:
		return classOf(writeUntilError(p.conn))
	case actReadBriefly:
		_ = p.conn.SetReadDeadline(time.Now().Add(20 * time.Microsecond))
		defer func() { _ = p.conn.SetReadDeadline(never) }()
		return p.read(s.size)
	case actRead:
		return p.read(s.size)
	case actReadToEnd:
		rest, err := io.ReadAll(p.conn)
		if errors.Is(err, syscall.ECONNRESET) {
			err = nil
		}
		return fmt.Sprintf("right bytes %t, %s", p.consume(rest), classOf(err))
	case actReadDeadline:
		return classOf(p.conn.SetReadDeadline(deadline))
	case actWriteDeadline:
		return classOf(p.conn.SetWriteDeadline(deadline))
	case actCloseWrite:
		return classOf(p.conn.CloseWrite())
	default:
		return classOf(p.conn.Close())
	}
}

func (p *player) read(size int) string {
	buf := make([]byte, size)
	count, err := p.conn.Read(buf)
	if err == nil && count > 0 {
		var more int
		more, err = io.ReadFull(p.conn, buf[count:])
		count += more
	}
	return fmt.Sprintf("%d bytes, right bytes %t, %s", count, p.consume(buf[:count]), classOf(err))
}

func (p *player) consume(got []byte) (right bool) {
	p.input, right = bytes.CutPrefix(p.input, got)
	return right
}

func classOf(err error) string {
	switch {
	case err == nil:
		return "ok"
	case err == io.EOF: //nolint:errorlint // It must be bare.
		return "EOF"
	case errors.Is(err, net.ErrClosed):
		return "closed"
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "timeout"
	case errors.Is(err, syscall.EPIPE), errors.Is(err, syscall.ECONNRESET):
		return "broken"
	}
	return err.Error()
}
