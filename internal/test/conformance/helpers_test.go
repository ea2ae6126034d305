//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var (
	longAgo = time.Unix(1, 0)
	never   time.Time
)

// moment lets a call that is about to block get there. A case is weaker, but
// still right, when the machine is too busy for that.
const moment = 10 * time.Millisecond

func pair(t *testing.T, n *testbed.Network) (client, server rnet.Conn) {
	t.Helper()
	c, s := n.Pair(t)
	return asTCP(t, c), asTCP(t, s)
}

func asTCP(t *testing.T, c net.Conn) rnet.Conn {
	t.Helper()
	require.Implements(t, (*rnet.Conn)(nil), c)
	return patient(c).(rnet.Conn)
}

// patient keeps Close from taking a machine that stalls for a second for a dead
// peer. Where the kernel finishes the stream, Close stays as it is.
func patient(c net.Conn) net.Conn {
	if _, anchored := c.(*anchor.Handle); !anchored && rnet.TransportOf(c) != rnet.TCP {
		_ = c.(rnet.Conn).SetLinger(int(2 * testbed.Patience / time.Second))
	}
	return c
}

func send(t *testing.T, w io.Writer, text string) {
	t.Helper()
	n, err := io.WriteString(w, text)
	require.NoError(t, err)
	require.Len(t, text, n)
}

func expect(t *testing.T, r io.Reader, text string) {
	t.Helper()
	got := make([]byte, len(text))
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	requireSame(t, []byte(text), got)
}

// requireSame compares without printing megabytes.
func requireSame(t *testing.T, want, got []byte) {
	t.Helper()
	if bytes.Equal(want, got) {
		return
	}
	at := 0
	for at < min(len(want), len(got)) && want[at] == got[at] {
		at++
	}
	require.FailNow(t, "wrong bytes", "got %d, want %d, the first difference is at %d", len(got), len(want), at)
}

func expectEOF(t *testing.T, r io.Reader) {
	t.Helper()
	n, err := r.Read(make([]byte, 1))
	require.Zero(t, n)
	require.Same(t, io.EOF, err, "got %v", err)
}

func expectAll(t *testing.T, r io.Reader, want []byte) {
	t.Helper()
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	requireSame(t, want, got)
}

// exchange proves that a connection works both ways.
func exchange(t *testing.T, a, b net.Conn) {
	t.Helper()
	send(t, a, "ping")
	expect(t, b, "ping")
	send(t, b, "pong")
	expect(t, a, "pong")
}

func readByte(r io.Reader) error {
	_, err := r.Read(make([]byte, 1))
	return err
}

func write(w io.Writer, data []byte) error {
	_, err := w.Write(data)
	return err
}

// errOf drops a count.
func errOf[N int | int64](_ N, err error) error { return err }

func reset(t *testing.T, c rnet.Conn) {
	t.Helper()
	require.NoError(t, c.SetLinger(0))
	require.NoError(t, c.Close())
}

// requireOpError requires a bare *net.OpError that matches one of the causes.
func requireOpError(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	require.IsType(t, (*net.OpError)(nil), err, "got %v", err)
	var opErr *net.OpError
	require.ErrorAs(t, err, &opErr)
	assert.Equal(t, op, opErr.Op, "in %v", err)
	requireCause(t, err, causes...)
}

func requireCause(t *testing.T, err error, causes ...error) {
	t.Helper()
	require.True(t, slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) }),
		"got %v, want one of %v", err, causes)
}

func requireFatal(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	requireOpError(t, err, op, causes...)
	assert.False(t, os.IsTimeout(err), "%v passes for a timeout", err)
}

func requireTimeout(t *testing.T, err error, op string) {
	t.Helper()
	requireOpError(t, err, op, os.ErrDeadlineExceeded)
	var opErr *net.OpError
	require.ErrorAs(t, err, &opErr)
	assert.True(t, opErr.Timeout())
	assert.True(t, opErr.Temporary())
}

func requireBroken(t *testing.T, writeErr error) {
	t.Helper()
	requireFatal(t, writeErr, "write", syscall.EPIPE, syscall.ECONNRESET)
}

// block starts a call and requires that it does not return by itself.
func block(t *testing.T, call func() error) <-chan error {
	t.Helper()
	result := testbed.Go(call)
	select {
	case err := <-result:
		require.FailNow(t, "the call did not block", "it returned %v", err)
	case <-time.After(moment):
	}
	return result
}

// fillSeed is the stream that fill writes.
const fillSeed = 1

// fill writes until the connection takes no more, and returns what it took.
func fill(t *testing.T, c net.Conn) int {
	t.Helper()
	source, chunk, total := testbed.Stream(fillSeed), make([]byte, 100_003), 0
	for rest := chunk[:0]; ; {
		if len(rest) == 0 {
			_, _ = source.Read(chunk)
			rest = chunk
		}
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(moment)))
		n, err := c.Write(rest)
		total, rest = total+n, rest[n:]
		require.Less(t, total, 256<<20, "unread bytes have no bound")
		if err == nil {
			require.Empty(t, rest, "short write without an error")
			continue
		}
		requireTimeout(t, err, "write")
		if n == 0 && total > 0 {
			require.NoError(t, c.SetWriteDeadline(never))
			return total
		}
	}
}

func writeUntilError(w io.Writer) error {
	chunk := make([]byte, 16<<10)
	for {
		if err := write(w, chunk); err != nil {
			return err
		}
	}
}

// blockWrite leaves a Write waiting for a peer that does not read.
func blockWrite(t *testing.T, c net.Conn) <-chan error {
	t.Helper()
	fill(t, c)
	return block(t, func() error { return writeUntilError(c) })
}

func blockRead(t *testing.T, c net.Conn) <-chan error {
	t.Helper()
	return block(t, func() error { return readByte(c) })
}

// setters calls everything that tunes a connection.
func setters(c rnet.Conn) map[string]error {
	return map[string]error{
		"SetDeadline":        c.SetDeadline(never),
		"SetReadDeadline":    c.SetReadDeadline(never),
		"SetWriteDeadline":   c.SetWriteDeadline(never),
		"SetNoDelay":         c.SetNoDelay(true),
		"SetKeepAlive":       c.SetKeepAlive(true),
		"SetKeepAlivePeriod": c.SetKeepAlivePeriod(time.Minute),
		"SetKeepAliveConfig": c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}),
		"SetLinger":          c.SetLinger(-1),
		"SetReadBuffer":      c.SetReadBuffer(1 << 20),
		"SetWriteBuffer":     c.SetWriteBuffer(1 << 20),
	}
}

func addrPort(t *testing.T, addr net.Addr) netip.AddrPort {
	t.Helper()
	require.IsType(t, (*net.TCPAddr)(nil), addr)
	require.NotNil(t, addr)
	parsed := addr.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(parsed.Addr().Unmap(), parsed.Port())
}
