package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

const (
	beCommand = "RNET_TEST_BE_COMMAND"
	hangGuard = 90 * time.Second
	anyPort   = "127.0.0.1:0"
)

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" {
		main()
	}
	if os.Getenv(beHolder) != "" {
		hold(os.Args[1:])
	}
	leakcheck.Main(m)
}

// An output collects what a process writes.
type output struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

// await returns the last group of the first match, once there is one.
func (o *output) await(t *testing.T, pattern string) string {
	t.Helper()
	re := regexp.MustCompile(pattern)
	for deadline := time.Now().Add(hangGuard); ; time.Sleep(2 * time.Millisecond) {
		if match := re.FindStringSubmatch(o.String()); match != nil {
			return match[len(match)-1]
		}
		require.True(t, time.Now().Before(deadline), "no %q in:\n%s", pattern, o)
	}
}

type process struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr output
}

// program prepares a process that ends with the test at the latest.
func program(t *testing.T, path string, args ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), hangGuard)
	p := &process{Cmd: exec.CommandContext(ctx, path, args...), t: t}
	p.Stdout, p.Stderr = &p.stdout, &p.stderr
	t.Cleanup(func() { cancel(); _ = p.Wait() })
	return p
}

// rnetCommand runs this binary as the command.
func rnetCommand(t *testing.T, args ...string) *process {
	self, err := os.Executable()
	require.NoError(t, err)
	p := program(t, self, args...)
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "RNET_") })
	p.Env = append(inherited, beCommand+"=1", "GORACE=atexit_sleep_ms=0")
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	require.NoError(p.t, p.Start())
	return p
}

// exits runs the process to its end, and checks the code.
func (p *process) exits(code int) *process {
	p.t.Helper()
	if p.Process == nil {
		p.start()
	}
	_ = p.Wait()
	require.Equal(p.t, code, p.ProcessState.ExitCode(), "%v\n%.4000s\n%s", p.Args[1:], &p.stdout, &p.stderr)
	return p
}

func (p *process) signal(sig os.Signal) *process {
	p.t.Helper()
	require.NoError(p.t, p.Process.Signal(sig))
	return p
}

// address waits for a server to listen.
func (p *process) address() string {
	p.t.Helper()
	return p.stderr.await(p.t, `listening.*address(?:=|":")([^"\s]+)["\n]`)
}

// openInput gives the process an input that stays open.
func (p *process) openInput() io.WriteCloser {
	input, err := p.StdinPipe()
	require.NoError(p.t, err)
	return input
}

func decode[T any](p *process) (value T) {
	p.t.Helper()
	require.NoError(p.t, json.Unmarshal([]byte(p.stdout.String()), &value), p.stdout.String())
	return value
}

func hostPort(address string) string { return strings.TrimPrefix(address, "shm://") }

func listenTCP(t *testing.T) *net.TCPListener {
	ln, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln.(*net.TCPListener)
}

func withHangGuard(t *testing.T, conn net.Conn, err error) *net.TCPConn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(hangGuard)))
	return conn.(*net.TCPConn)
}

func acceptTCP(t *testing.T, ln *net.TCPListener) *net.TCPConn {
	t.Helper()
	require.NoError(t, ln.SetDeadline(time.Now().Add(hangGuard)))
	conn, err := ln.Accept()
	return withHangGuard(t, conn, err)
}

func dialTCP(t *testing.T, address string) *net.TCPConn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	return withHangGuard(t, conn, err)
}

func send(t *testing.T, w io.Writer, message string) {
	t.Helper()
	_, err := io.WriteString(w, message)
	require.NoError(t, err)
}

func receive(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func receiveAll(t *testing.T, r io.Reader) string {
	t.Helper()
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	return string(got)
}

// proxyPair returns a TCP address that leads to target over shm.
func proxyPair(t *testing.T, target string) (address string, near *process) {
	far := rnetCommand(t, "proxy", "shm://"+anyPort, target).start()
	near = rnetCommand(t, "proxy", "-v", anyPort, far.address()).start()
	return near.address(), near
}
