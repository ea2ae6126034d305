package negotiate

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const envRole = "RNET_TEST_ROLE"

// TestChild plays a role for another test, until its input ends.
func TestChild(t *testing.T) {
	role, address, _ := strings.Cut(os.Getenv(envRole), " ")
	if role == "" {
		t.Skip("only other tests run this")
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	switch role {
	case "server", "hasty-server": // prints its address, then what each client says
		if role == "hasty-server" {
			p.offerLifetime, p.joinGrace = 4*brief, brief
		}
		ln, err := p.Listen("tcp", address, ListenConfig{})
		require.NoError(t, err)
		fmt.Println(ln.Addr())
		for {
			conn, err := ln.Accept()
			require.NoError(t, err)
			go func() {
				said, _ := io.ReadAll(conn)
				fmt.Printf("%s\n", said)
				_ = conn.Close()
			}()
		}
	case "client": // dials for ever, and prints a line once it has begun
		begun := sync.OnceFunc(func() { fmt.Println() })
		for range 4 {
			go func() {
				for {
					if conn, err := p.Dial("tcp", address, patient); err == nil {
						reset(conn.(resettableConn))
						begun()
					}
				}
			}()
		}
		select {}
	}
}

type child struct {
	t     *testing.T
	cmd   *exec.Cmd
	lines chan string
}

func startChild(t *testing.T, role, address string) child {
	c := child{t, exec.Command(os.Args[0], "-test.run=^TestChild$"), make(chan string, 1<<16)}
	c.cmd.Env, c.cmd.Stderr = append(os.Environ(), envRole+"="+role+" "+address), os.Stderr
	_, err := c.cmd.StdinPipe()
	require.NoError(t, err)
	out, err := c.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, c.cmd.Start())
	t.Cleanup(c.kill)
	go func() {
		for scanner := bufio.NewScanner(out); scanner.Scan(); {
			c.lines <- scanner.Text()
		}
	}()
	return c
}

func (c child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}

func (c child) line() string {
	c.t.Helper()
	select {
	case line := <-c.lines:
		return line
	case <-time.After(patience):
		require.FailNow(c.t, "the child has said no more")
		return ""
	}
}

// pause stops the child for meanwhile, and for longer than its listener's periods.
func (c child) pause(meanwhile func()) {
	require.NoError(c.t, c.cmd.Process.Signal(syscall.SIGSTOP))
	require.NoError(c.t, unix.Waitid(unix.P_PID, c.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
	meanwhile()
	time.Sleep(6 * brief)
	require.NoError(c.t, c.cmd.Process.Signal(syscall.SIGCONT))
}

// remoteListener stands for a child's listener where only its address is needed.
type remoteListener struct {
	net.Listener
	addr net.Addr
}

func (l remoteListener) Addr() net.Addr { return l.addr }

func (c child) listener() net.Listener {
	addr, err := net.ResolveTCPAddr("tcp", c.line())
	require.NoError(c.t, err)
	return remoteListener{addr: addr}
}

// A dial and a Close that need nothing more of a stopped server still deliver.
func TestBytesSentWhileTheServerIsStoppedArrive(t *testing.T) {
	p, server := newProcess(t, HostConfig{SHM: newSHM(t)}), startChild(t, "server", anyLoopbackPort)
	ln := server.listener()
	joined, declined := p.dial(ln, patient), p.dialByHand(SHM, ln)
	requireTransport(t, SHM, joined)
	server.pause(func() {
		require.NoError(t, send(joined, []byte("with a path")...))
		require.NoError(t, joined.Close())

		declined.stream.Reset()
		require.NoError(t, send(declined.tcp, []byte("with none")...))
		require.NoError(t, declined.tcp.Close())
	})
	assert.ElementsMatch(t, []string{"with a path", "with none"}, []string{server.line(), server.line()})
}

func TestDialerThatPausesAfterTheGreetingStillJoins(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p := spawn().untimed()
		p.joinGrace = brief
		ln := p.listen(ListenConfig{})
		h := spawn().dialByHand(transport, ln)
		server := accept(t, ln)
		require.ErrorIs(t, FallbackOf(server), errNoRequest)
		require.NoError(t, h.join())
		require.Eventually(t, func() bool { return TransportOf(server) == transport }, patience, time.Millisecond)
		requireExactStreams(t, h.tcp, server)
	})
}

func TestEveryMessageOutlastsAStoppedServer(t *testing.T) {
	p, server := newProcess(t, HostConfig{SHM: newSHM(t)}), startChild(t, "hasty-server", anyLoopbackPort)
	address := server.listener().Addr().String()
	var (
		clients sync.WaitGroup
		mu      sync.Mutex
		missing = map[string]bool{}
	)
	for client := range 16 {
		clients.Go(func() {
			for i := range 40 {
				message := fmt.Sprint(client, "/", i)
				conn, err := p.Dial("tcp", address, DialConfig{NegotiationTimeout: brief})
				if !assert.NoError(t, err) {
					return
				}
				assert.NoError(t, send(conn, []byte(message)...))
				assert.NoError(t, conn.Close())
				mu.Lock()
				missing[message] = true
				mu.Unlock()
			}
		})
	}
	first := server.line()
	server.pause(clients.Wait)
	for delete(missing, first); len(missing) > 0; {
		delete(missing, server.line())
	}
}

func TestNextDialAfterImpatientOnesSwitches(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, ln := spawn(), spawn().untimed().listen(ListenConfig{})
		for limit := 10 * time.Microsecond; limit < 5*time.Millisecond; limit += limit / 4 {
			for _, cfg := range []DialConfig{{NegotiationTimeout: limit}, {Net: net.Dialer{Timeout: limit}}} {
				if conn, err := p.Dial("tcp", ln.Addr().String(), cfg); err == nil {
					reset(conn.(resettableConn))
				}
				p.freezeMemory()
				requireTransport(t, transport, p.dial(ln, patient))
			}
		}
		requireNoNegotiation(t, negotiator(ln))
	})
}

func TestKilledClientsLeaveNoNegotiation(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	ln := p.listen(ListenConfig{})
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			go func() {
				_, _ = io.Copy(io.Discard, conn)
				_ = conn.Close()
			}()
		}
	}()
	for range 30 {
		client := startChild(t, "client", ln.Addr().String())
		client.line()
		client.kill()
	}
	requireNoNegotiation(t, negotiator(ln))
	requireTransport(t, SHM, p.dial(ln, patient))
}

func TestNextDialAfterARestartAmidADialSwitches(t *testing.T) {
	p, old := newProcess(t, HostConfig{SHM: newSHM(t)}), startChild(t, "server", anyLoopbackPort)
	ln := old.listener()
	// The old server takes the offer, and the new one the TCP connection.
	conn := p.dialAcross(ln.Addr().String(), func() {
		old.kill()
		startChild(t, "server", ln.Addr().String()).line()
	})
	requireReason(t, conn, ReasonUnproven)
	p.freezeMemory()
	requireTransport(t, SHM, p.dial(ln, patient))
}
