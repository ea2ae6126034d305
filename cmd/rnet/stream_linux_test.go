package main

import (
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func randomText(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}

func hash(s string) [32]byte { return sha256.Sum256([]byte(s)) }

func TestCatCopiesBothWays(t *testing.T) {
	up, down := randomText(1, 5<<20), randomText(2, 3<<20)
	for _, at := range []string{"shm://" + anyPort, anyPort} {
		server := rnetCommand(t, "cat", at, "-listen")
		server.Stdin = strings.NewReader(down)
		client := rnetCommand(t, "cat", "-json", server.start().address())
		client.Stdin = strings.NewReader(up)
		assert.Equal(t, hash(down), hash(client.exits(0).stdout.String()))
		assert.Equal(t, hash(up), hash(server.exits(0).stdout.String()))
		assert.Contains(t, client.stderr.String(), `"bytes":5242880`)
	}
}

func TestCatHalfClose(t *testing.T) {
	server := rnetCommand(t, "cat", "-listen", "shm://"+anyPort)
	server.Stdout = nil
	requests, err := server.StdoutPipe()
	require.NoError(t, err)
	answers := server.openInput()
	client := rnetCommand(t, "cat", server.start().address())
	client.Stdin = strings.NewReader("question")
	client.start()

	assert.Equal(t, "question", receiveAll(t, requests))
	send(t, answers, "answer")
	require.NoError(t, answers.Close())
	assert.Equal(t, "answer", client.exits(0).stdout.String())
	server.exits(0)
}

func TestCatQuit(t *testing.T) {
	server := rnetCommand(t, "cat", "-listen", "shm://"+anyPort)
	server.Stdin = strings.NewReader("bye")
	client := rnetCommand(t, "cat", "-quit", server.start().address())
	client.openInput()
	assert.Equal(t, "bye", client.exits(0).stdout.String())
}

func TestCatInterruptedIsNoEOF(t *testing.T) {
	for _, transports := range []string{"shm,tcp", "tcp"} {
		server := rnetCommand(t, "cat", "-listen", anyPort).start()
		client := rnetCommand(t, "cat", server.address(), "-transports", transports)
		input := client.openInput()
		client.start()
		send(t, input, "part")
		server.stdout.await(t, "part")
		assert.Contains(t, client.signal(os.Interrupt).exits(exitFailure).stderr.String(), "interrupted")
		server.exits(exitFailure)
	}
}

func TestCatKilledIsNoEOF(t *testing.T) {
	ln := listenTCP(t)
	client := rnetCommand(t, "cat", ln.Addr().String())
	send(t, client.openInput(), "part")
	client.start()
	server := acceptTCP(t, ln)
	receive(t, server, "part")
	client.signal(os.Kill)
	requireReset(t, server)
}

// The output is held up until the peer has reset, so a write learns of it first.
func TestCatQuitSeesAResetThatAWriteTook(t *testing.T) {
	held, output, err := os.Pipe()
	require.NoError(t, err)
	defer held.Close()
	defer output.Close()
	capacity, err := unix.FcntlInt(output.Fd(), unix.F_SETPIPE_SZ, 1)
	require.NoError(t, err)

	ln := listenTCP(t)
	client := rnetCommand(t, "cat", "-quit", "-v", ln.Addr().String())
	client.Stdin, client.Stdout = rand.NewChaCha8([32]byte{}), output
	client.start()
	require.NoError(t, output.Close())
	server := acceptTCP(t, ln)
	send(t, server, strings.Repeat("x", 2*capacity))
	receive(t, held, "x")
	require.NoError(t, server.SetLinger(0))
	require.NoError(t, server.Close())

	client.stderr.await(t, "sending failed|rnet cat: ")
	receiveAll(t, held)
	assert.Regexp(t, "rnet cat: .*connection reset", client.exits(exitFailure).stderr.String())
}

func TestCatFullDisk(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	ln := listenTCP(t)
	client := rnetCommand(t, "cat", ln.Addr().String())
	client.Stdout = full
	client.start()
	send(t, acceptTCP(t, ln), "data")
	assert.Contains(t, client.exits(exitFailure).stderr.String(), "no space")
}

// connectThrough returns both ends of a connection that has carried a byte.
func connectThrough(t *testing.T, address string, backend *net.TCPListener) (client, server *net.TCPConn) {
	t.Helper()
	client = dialTCP(t, address)
	server = acceptTCP(t, backend)
	send(t, server, "!")
	receive(t, client, "!")
	return client, server
}

func requireReset(t *testing.T, conn net.Conn) {
	t.Helper()
	_, err := io.ReadAll(conn)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

// requireTurnedAway allows for a reset that overtakes the end of the dial.
func requireTurnedAway(t *testing.T, address string) {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	if err != nil {
		require.ErrorIs(t, err, syscall.ECONNRESET)
		return
	}
	requireReset(t, withHangGuard(t, conn, nil))
}

func TestProxyKeepsEndings(t *testing.T) {
	backend := listenTCP(t)
	address, near := proxyPair(t, backend.Addr().String())
	large := randomText(3, 4<<20)
	for _, serverFirst := range []bool{false, true} {
		first, second := connectThrough(t, address, backend)
		if serverFirst {
			first, second = second, first
		}
		send(t, first, "question")
		require.NoError(t, first.CloseWrite())
		assert.Equal(t, "question", receiveAll(t, second))
		go func(answering net.Conn) { _, _ = io.WriteString(answering, large); _ = answering.Close() }(second)
		assert.Equal(t, hash(large), hash(receiveAll(t, first)))

		first, second = connectThrough(t, address, backend)
		if serverFirst {
			first, second = second, first
		}
		require.NoError(t, first.SetLinger(0))
		require.NoError(t, first.Close())
		requireReset(t, second)
	}
	near.stderr.await(t, "from=tcp to=shm sent=8 received=4194305")
}

func TestProxyDrains(t *testing.T) {
	backend := listenTCP(t)
	proxy := rnetCommand(t, "proxy", anyPort, backend.Addr().String(), "-drain", "5m").start()
	client, server := connectThrough(t, proxy.address(), backend)
	proxy.signal(syscall.SIGTERM).stderr.await(t, "draining open=1")

	send(t, client, "late")
	require.NoError(t, client.CloseWrite())
	assert.Equal(t, "late", receiveAll(t, server))
	send(t, server, "later")
	require.NoError(t, server.Close())
	assert.Equal(t, "later", receiveAll(t, client))
	proxy.exits(0)
}

func TestProxyCutsShort(t *testing.T) {
	for name, c := range map[string]struct {
		drain string
		stop  func(*process)
	}{
		"drain runs out": {"1ms", func(p *process) { p.signal(syscall.SIGTERM).exits(exitFailure) }},
		"Ctrl-C":         {"5m", func(p *process) { p.signal(os.Interrupt).exits(0) }},
		"second SIGTERM": {"5m", func(p *process) {
			p.signal(syscall.SIGTERM).stderr.await(p.t, "draining")
			p.signal(syscall.SIGTERM).exits(0)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			backend := listenTCP(t)
			proxy := rnetCommand(t, "proxy", anyPort, backend.Addr().String(), "-drain", c.drain).start()
			client, server := connectThrough(t, proxy.address(), backend)
			c.stop(proxy)
			requireReset(t, client)
			requireReset(t, server)
		})
	}
}

func TestProxyKilledIsNoEOF(t *testing.T) {
	backend := listenTCP(t)
	proxy := rnetCommand(t, "proxy", anyPort, backend.Addr().String()).start()
	client, server := connectThrough(t, proxy.address(), backend)
	proxy.signal(os.Kill)
	requireReset(t, client)
	requireReset(t, server)
}

func TestProxyRefusals(t *testing.T) {
	backend := listenTCP(t)
	proxy := rnetCommand(t, "proxy", anyPort, backend.Addr().String(), "-max-conns", "1").start()
	client, server := connectThrough(t, proxy.address(), backend)
	requireTurnedAway(t, proxy.address())
	send(t, client, "still here")
	receive(t, server, "still here")

	far := rnetCommand(t, "proxy", "shm://"+anyPort, backend.Addr().String(), "-allow", "127.0.0.2/32").start()
	near := rnetCommand(t, "proxy", anyPort, far.address()).start()
	requireTurnedAway(t, near.address())
	near.stderr.await(t, "connection refused")
}
