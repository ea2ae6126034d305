package main

import (
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDoctorLeavesACatWaiting(t *testing.T) {
	for name, c := range map[string]struct{ at, transports string }{
		"shm":          {"shm://" + anyPort, "shm"},
		"tcp gets shm": {anyPort, "shm,tcp"},
		"kernel TCP":   {anyPort, "tcp"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, down := range []string{"", "short", randomText(4, 9<<20)} {
				server := rnetCommand(t, "cat", "-listen", c.at)
				server.Stdin = strings.NewReader(down)
				address := server.start().address()
				for range 2 {
					rnetCommand(t, "doctor", address, "-transports", c.transports).exits(0)
				}
				client := rnetCommand(t, "cat", address, "-transports", c.transports)
				client.Stdin = strings.NewReader("file")
				assert.Equal(t, hash(down), hash(client.exits(0).stdout.String()))
				assert.Equal(t, "file", server.exits(0).stdout.String())
			}
		})
	}
}

func TestCatKeepsItsInputFromAProbe(t *testing.T) {
	server := rnetCommand(t, "cat", "-listen", anyPort)
	input := server.openInput()
	probe := dialTCP(t, server.start().address())
	send(t, input, "early ")
	receive(t, probe, "early ")
	require.NoError(t, probe.SetLinger(0))
	require.NoError(t, probe.Close())

	client := dialTCP(t, server.address())
	receive(t, client, "early ")
	send(t, input, "late")
	require.NoError(t, input.Close())
	assert.Equal(t, "late", receiveAll(t, client))
	require.NoError(t, client.Close())
	assert.Empty(t, server.exits(0).stdout.String(), "an empty stream is still a stream")
}

func TestCatTakesNoSecondPeer(t *testing.T) {
	for name, commit := range map[string]func(*process, *net.TCPConn, io.Writer){
		"the peer has sent": func(server *process, peer *net.TCPConn, _ io.Writer) {
			send(t, peer, "part")
			server.stdout.await(t, "part")
		},
		"too much to send again": func(_ *process, peer *net.TCPConn, input io.Writer) {
			go func() { _, _ = input.Write(make([]byte, maxKept+1)) }()
			_, err := io.CopyN(io.Discard, peer, maxKept+1)
			require.NoError(t, err)
		},
	} {
		server := rnetCommand(t, "cat", "-listen", anyPort)
		input := server.openInput()
		peer := dialTCP(t, server.start().address())
		commit(server, peer, input)
		require.NoError(t, peer.SetLinger(0))
		require.NoError(t, peer.Close())
		assert.Contains(t, server.exits(exitFailure).stderr.String(), "connection reset", name)
	}
}

func TestDoctorIsNoFailedTest(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", "-v", anyPort).start()
	rnetCommand(t, "doctor", server.address()).exits(0)
	assert.Equal(t, "ended", server.stderr.await(t, "test (ended|failed)"))
}

func TestClientsAtTheWrongPort(t *testing.T) {
	for name, c := range map[string]struct {
		serve func(net.Conn)
		want  string
	}{
		"short banner": {func(conn net.Conn) { _, _ = io.WriteString(conn, "+OK") }, `it sent "+OK"`},
		"echo":         {func(conn net.Conn) { _, _ = io.CopyN(conn, conn, 27) }, "echoes"},
	} {
		for _, command := range []string{"perf", "perf -check", "perf -wait poll", "selftest -transport tcp"} {
			t.Run(name+" "+command, func(t *testing.T) {
				ln := listenTCP(t)
				client := rnetCommand(t, append(strings.Fields(command), ln.Addr().String(), "-timeout", "1h")...).start()
				server := acceptTCP(t, ln)
				c.serve(server)
				client.exits(exitFailure)
				assert.Contains(t, client.stdout.String()+client.stderr.String(), c.want)
				_, err := io.ReadAll(server)
				assert.ErrorIs(t, err, syscall.ECONNRESET, "a waiting cat would take the request for a whole file")
			})
		}
	}
}

func TestPerfSaysThatItWaits(t *testing.T) {
	client := rnetCommand(t, "perf", listenTCP(t).Addr().String(), "-timeout", "1h").start()
	client.stderr.await(t, "no reply yet.* limit=1h")
}

func TestPerfServerTurnsAStrangerAwayAtOnce(t *testing.T) {
	conn := dialTCP(t, rnetCommand(t, "perf", "-listen", anyPort).start().address())
	send(t, conn, "hi\n")
	assert.Contains(t, receiveAll(t, conn), `not a perf client of this version: it sent "hi\n"`)
}
