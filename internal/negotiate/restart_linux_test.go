package negotiate

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/rdmacore"
	processes "github.com/rsock-go/rnet/internal/leaf/child"
)

const envWorker = "RNET_TEST_WORKER"

// A worker is a server in a process of its own. It answers each line with its name and the line.
type worker struct {
	name string
	// plain keeps it to package net. It listens at address with SO_REUSEPORT, or else inherits socket.
	plain   bool
	address string
	socket  *os.File
}

// TestWorker serves until its input ends, and then finishes what it has accepted.
func TestWorker(t *testing.T) {
	var w worker
	if _, err := fmt.Sscanf(os.Getenv(envWorker), "%q %t %q", &w.name, &w.plain, &w.address); err != nil {
		t.Skip("only other tests run this")
	}
	ln, parent := w.listen(t), processes.Parent()
	require.NoError(t, processes.Send(parent, ln.Addr().String()))
	go func() {
		_, _ = processes.Receive[bool](parent)
		if w.address != "" {
			drainReusedPort(t, ln)
		}
		assert.NoError(t, ln.Close())
	}()
	var served sync.WaitGroup
	defer served.Wait()
	for {
		conn, err := ln.Accept()
		if err != nil {
			require.ErrorIs(t, err, net.ErrClosed)
			return
		}
		served.Go(func() {
			defer conn.Close()
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				_, _ = fmt.Fprintln(conn, w.name, lines.Text())
			}
		})
	}
}

// adapterAddr is empty unless this run is promised a device.
func adapterAddr() string {
	addr, _, _ := strings.Cut(os.Getenv("RNET_TEST_RDMA"), ",")
	return addr
}

func realTransports(t *testing.T) HostConfig {
	cfg := HostConfig{SHM: newSHM(t)}
	if adapterAddr() != "" {
		var err error
		cfg.RDMA, err = rdmacore.New()
		require.NoError(t, err)
	}
	return cfg
}

func (w worker) listen(t *testing.T) (ln net.Listener) {
	p := newProcess(t, realTransports(t))
	p.sharedGrace = patience
	lc, err := reusePort, error(nil)
	lc.SetMultipathTCP(false) // which takes no steering program
	switch {
	case w.address == "":
		file := os.NewFile(3, "listener")
		defer file.Close()
		if ln, err = net.FileListener(file); err == nil && !w.plain {
			return p.adopt(ln, ListenConfig{})
		}
	case w.plain:
		ln, err = lc.Listen(t.Context(), "tcp", w.address)
	default:
		ln, err = p.Listen("tcp", w.address, ListenConfig{Net: lc})
	}
	return closing(t, ln, err)
}

// drainReusedPort steers connections to the port's second socket, and waits for ln's
// queue to empty. A plain program must do so too, or its Close resets that queue.
func drainReusedPort(t *testing.T, ln net.Listener) {
	control(ln.(SocketListener), func(fd int) {
		second := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}}
		assert.NoError(t, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &second))
		for empty := 0; empty < 5; time.Sleep(brief / 3) {
			if info, _ := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); info.Unacked == 0 {
				empty++
			}
		}
	})
}

func (w worker) start(t *testing.T) (proc *processes.Process, address string) {
	cmd := processes.Command(fmt.Sprintf("%s=%q %t %q", envWorker, w.name, w.plain, w.address), "GORACE=atexit_sleep_ms=0")
	if cmd.Args = append(cmd.Args, "-test.run=^TestWorker$"); w.socket != nil {
		cmd.ExtraFiles = []*os.File{w.socket}
	}
	proc, err := processes.Start(cmd)
	require.NoError(t, err)
	t.Cleanup(func() {
		proc.Kill()
		_ = proc.Close()
	})
	address, err = processes.Receive[string](proc.Channel)
	require.NoError(t, err)
	return proc, address
}

// activate returns a listening socket that no process accepts from. Starting a child
// with it leaves it non-blocking, which one from File would not.
func activate(t *testing.T) (socket *os.File, address string) {
	ln, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(adapterAddr(), "127.0.0.1"), "0"))
	require.NoError(t, err)
	control(ln.(SocketListener), func(fd int) {
		fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		socket = closing(t, os.NewFile(uintptr(fd), "listener"), err)
	})
	require.NoError(t, ln.Close())
	return socket, ln.Addr().String()
}

// ask returns the name of the worker that has answered.
func ask(conn net.Conn, question string) (string, error) {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := fmt.Fprintln(conn, question); err != nil {
		return "", err
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	if name, echo, _ := strings.Cut(line, " "); err != nil || echo == question+"\n" {
		return name, err
	}
	return "", errors.New("a wrong answer: " + line)
}

// requirePathsFrom dials until each of the workers has answered. Every connection gets shm.
func requirePathsFrom(t *testing.T, address string, names ...string) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	for seen := map[string]bool{}; len(seen) < len(names); {
		p.habits.endRun(addrPortOf(resolved(t, address)))
		conn, err := p.Dial("tcp", address, patient)
		name, err := ask(closing(t, conn, err), "who")
		require.NoError(t, err)
		require.Contains(t, names, name)
		awaitTransport(t, SHM, conn)
		require.NoError(t, conn.Close())
		seen[name] = true
	}
}

func resolved(t *testing.T, address string) net.Addr {
	addr, err := net.ResolveTCPAddr("tcp", address)
	require.NoError(t, err)
	return addr
}

func awaitHolder(t *testing.T, address string) {
	p, ln := newProcess(t, HostConfig{SHM: newSHM(t)}), remoteListener{addr: resolved(t, address)}
	require.Eventually(t, func() bool {
		_, err := p.makeOffer(SHM, addrPortOf(ln.Addr()), offerTo(ln))
		return cause{err: err}.foundShared()
	}, patience, time.Millisecond)
}

// onEachSharing runs body with a first worker's place, and a way to the same port for others.
func onEachSharing(t *testing.T, body func(t *testing.T, start func(name string, plain bool) (*processes.Process, string))) {
	t.Run("descriptor", func(t *testing.T) {
		socket, _ := activate(t)
		body(t, func(name string, plain bool) (*processes.Process, string) {
			return worker{name: name, plain: plain, socket: socket}.start(t)
		})
	})
	t.Run("SO_REUSEPORT", func(t *testing.T) {
		address := anyLoopbackPort
		body(t, func(name string, plain bool) (proc *processes.Process, _ string) {
			proc, address = worker{name: name, plain: plain, address: address}.start(t)
			return proc, address
		})
	})
}

func TestProcessesOnOnePortEachGetSHM(t *testing.T) {
	onEachSharing(t, func(t *testing.T, start func(string, bool) (*processes.Process, string)) {
		holder, address := start("a", false)
		start("b", false)
		start("c", false)
		requirePathsFrom(t, address, "a", "b", "c")
		holder.Kill()
		_ = holder.Close()
		awaitHolder(t, address)
		requirePathsFrom(t, address, "b", "c")
	})
}

func TestGracefulRestartUnderLoadFailsNoRequest(t *testing.T) {
	for name, plain := range map[string][2]bool{"rnet to rnet": {}, "plain to rnet": {true, false}, "rnet to plain": {false, true}} {
		t.Run(name, func(t *testing.T) {
			onEachSharing(t, func(t *testing.T, start func(string, bool) (*processes.Process, string)) {
				old, address := start("old", plain[0])
				awaitAnswers, stop := load(t, address)
				awaitAnswers("old")
				start("new", plain[1])
				awaitAnswers("new")
				require.NoError(t, old.Close())
				awaitAnswers("new")
				if stop(); !plain[1] {
					awaitHolder(t, address)
					requirePathsFrom(t, address, "new")
				}
			})
		})
	}
}

func TestRestartOnTheAdapterHandsOverBothPaths(t *testing.T) {
	if adapterAddr() == "" {
		t.Skip("RNET_TEST_RDMA is not set")
	}
	socket, address := activate(t)
	p := newProcess(t, realTransports(t))
	// An heir takes the port a moment after its holder has left, and a slow Accept gives no path.
	awaitRDMA := func(from string) (conn net.Conn) {
		for start := time.Now(); ; require.NoError(t, conn.Close()) {
			require.Less(t, time.Since(start), patience, "no path from %s", from)
			var err error
			conn, err = p.Dial("tcp", address, DialConfig{Options: Options{Transports: []Transport{RDMA, TCP}}})
			require.NoError(t, err)
			for range 20 {
				name, err := ask(conn, "who")
				require.NoError(t, err)
				if stats, _ := StatsOf(conn); name == from && stats.Carrier == "rdma" {
					return conn
				}
				time.Sleep(20 * time.Millisecond)
			}
		}
	}
	old, _ := worker{name: "old", socket: socket}.start(t)
	lasting := awaitRDMA("old")
	worker{name: "new", socket: socket}.start(t)
	require.NoError(t, processes.Send(old.Channel, true)) // it stops listening, and serves on
	require.NoError(t, awaitRDMA("new").Close())
	name, err := ask(lasting, "still")
	require.NoError(t, errors.Join(err, lasting.Close(), old.Close()))
	require.Equal(t, "old", name)

	require.NoError(t, awaitRDMA("new").Close())
	requirePathsFrom(t, address, "new")
}

// load makes a connection for each request, from rnet and plain clients, until stop.
func load(t *testing.T, address string) (awaitAnswers func(name string), stop func()) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	answers, dst := map[string]*atomic.Int64{"old": {}, "new": {}}, addrPortOf(resolved(t, address))
	ctx, cancel := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	for client := range 6 {
		cfg := DialConfig{NegotiationTimeout: time.Hour}
		if client == 0 {
			cfg.Transports = []Transport{TCP}
		}
		clients.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				p.habits.endRun(dst) // or brief connections would stop asking for paths
				conn, err := p.Dial("tcp", address, cfg)
				if !assert.NoError(t, err) {
					return
				}
				if name, err := ask(conn, fmt.Sprint(client, "/", i)); assert.NoError(t, err) {
					answers[name].Add(1)
				}
				assert.NoError(t, conn.Close())
			}
		})
	}
	stop = func() {
		cancel()
		clients.Wait()
	}
	t.Cleanup(stop)
	return func(name string) {
		enough := answers[name].Load() + 100
		require.Eventually(t, func() bool { return answers[name].Load() >= enough }, patience, time.Millisecond)
	}, stop
}

func TestSocketActivationServesWhatWasQueued(t *testing.T) {
	socket, address := activate(t)
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	var early []net.Conn
	for range 3 {
		conn, err := p.Dial("tcp", address, DialConfig{NegotiationTimeout: time.Hour})
		early = append(early, closing(t, conn, err))
	}
	sayAndCloseWrite(t, early[2], "first\n")

	worker{name: "a", socket: socket}.start(t)
	for _, conn := range early[:2] {
		_, err := ask(conn, "who")
		require.NoError(t, err)
	}
	answer, err := io.ReadAll(early[2])
	require.NoError(t, err)
	assert.Equal(t, "a first\n", string(answer))
	conn, err := p.Dial("tcp", address, patient)
	awaitTransport(t, SHM, closing(t, conn, err))
}
