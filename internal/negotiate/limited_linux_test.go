package negotiate

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/shm"
	copies "github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// This is the rig for tests of limits, which belong to a whole process.

const (
	envLimited = "RNET_TEST_LIMITED"
	// plainNetwork has package net itself do the work.
	plainNetwork = "plain"
)

// An order is carried out by a limited process, field by field.
type order struct {
	// Limits has soft ones by resource. That on address space is on top of what is mapped.
	Limits map[int]uint64
	// Listen is a network to echo on, Count times. Dial is an address to connect to as
	// often, on network tcp, and from a new host each time if Apart.
	Listen, Dial string
	Count        int
	Apart        bool
	Transports   []Transport
	// Lazy has a new listener call no Accept.
	Lazy bool
	// Echo sends bytes round each dialed connection.
	Echo bool
	// Memory is charged to the ration, and Map is address space to take.
	Memory, Map int64
	// Hog takes descriptors until all numbers below it are used. If negative, it gives them back.
	Hog int
}

// A status is a limited process's answer.
type status struct {
	Addrs []string
	Error string
	// Open counts its connections, and Served those that Accept gave before its first error.
	Open, Served int
	AcceptError  string
	// Reasons counts connections by the reason that they are on TCP, or else under "".
	Reasons            map[string]int
	Descriptors, Share int64
	Moves              map[string]uint64
	Warnings           string
}

// newPeer is like a process's own host.
func newPeer(t *testing.T) process {
	provider, err := shm.New(shm.Config{ReceiveMemory: shmReceiveMemory, SpareReceiveMemory: shmSpareMemory})
	require.NoError(t, err)
	return newProcess(t, HostConfig{SHM: provider})
}

type subject struct {
	process
	hogged []int
	lazy   []net.Listener

	mu       sync.Mutex
	conns    map[net.Conn]bool // whether it was dialed
	status   status
	warnings bytes.Buffer
}

// TestLimited takes orders for another test, until its input ends.
func TestLimited(t *testing.T) {
	if os.Getenv(envLimited) == "" {
		t.Skip("only other tests run this")
	}
	provider, err := shm.New(shm.Config{ReceiveMemory: shmReceiveMemory, SpareReceiveMemory: shmSpareMemory})
	require.NoError(t, err)
	s := &subject{process: newProcess(t, HostConfig{SHM: provider, RDMA: newAdapter(t)}), conns: map[net.Conn]bool{}}
	logging.Set(slog.New(slog.NewTextHandler(s, &slog.HandlerOptions{Level: slog.LevelWarn})))
	_ = copies.Answer(copies.Parent(), func(o order) status { return s.report(s.obey(o)) })
	syscall.Exit(0)
}

func (s *subject) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.warnings.Write(line)
}

func (s *subject) obey(o order) (err error) {
	for resource, soft := range o.Limits {
		var limit unix.Rlimit
		if resource == unix.RLIMIT_AS {
			usage, _ := os.ReadFile("/proc/self/statm")
			pages, _ := strconv.ParseUint(strings.Fields(string(usage))[0], 10, 64)
			soft += pages * uint64(os.Getpagesize())
		}
		err = errors.Join(err, unix.Getrlimit(resource, &limit), unix.Setrlimit(resource, &unix.Rlimit{Cur: soft, Max: limit.Max}))
	}
	for i := 0; err == nil && i < max(o.Count, 1); i++ {
		if o.Listen != "" {
			err = s.serve(o)
		} else if o.Dial != "" {
			err = s.call(o)
		}
	}
	if ration.Memory.Charge(o.Memory); o.Map > 0 {
		_, err = unix.Mmap(-1, 0, int(o.Map), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	}
	s.hog(o.Hog)
	for conn, dialed := range s.list() {
		if o.Echo && dialed {
			err = errors.Join(err, bounce(conn, 100_000))
		}
	}
	return err
}

func (s *subject) hog(below int) {
	for ; below < 0 && len(s.hogged) > 0; s.hogged = s.hogged[1:] {
		_ = unix.Close(s.hogged[0])
	}
	for fd := 0; fd < below-1; s.hogged = append(s.hogged, fd) {
		var err error
		if fd, err = unix.Dup(0); err != nil {
			return
		}
	}
}

func (s *subject) serve(o order) (err error) {
	var ln net.Listener
	if o.Lazy {
		s.firstAnswerWait = patience
	}
	if o.Listen == plainNetwork {
		ln, err = net.Listen("tcp", "127.0.0.1:0")
	} else {
		ln, err = s.Listen(o.Listen, "127.0.0.1:0", ListenConfig{Options: Options{Transports: o.Transports}})
	}
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.status.Addrs = append(s.status.Addrs, ln.Addr().String())
	if o.Lazy {
		s.lazy = append(s.lazy, ln)
		return nil
	}
	go func() {
		for {
			if s.accepted(ln.Accept()) != nil {
				time.Sleep(5 * time.Millisecond) // as net/http does
			}
		}
	}()
	return nil
}

func (s *subject) accepted(conn net.Conn, err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.status.AcceptError != "":
	case err != nil:
		s.status.AcceptError = bare(err).Error()
	default:
		s.status.Served++
	}
	if err == nil {
		s.conns[conn] = false
		go func() {
			_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) // splice would take pipes
			_ = conn.Close()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.conns, conn)
		}()
	}
	return err
}

func (s *subject) call(o order) error {
	from := s.process
	if o.Apart {
		from = newPeer(s.t)
	}
	conn, err := from.Dial("tcp", o.Dial, patient)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.conns[conn] = true
	}
	return bare(err)
}

func (s *subject) list() map[net.Conn]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.conns)
}

func (s *subject) report(err error) status {
	s.mu.Lock()
	r, conns := s.status, maps.Clone(s.conns)
	r.Warnings = s.warnings.String()
	s.mu.Unlock()
	if err != nil {
		r.Error = err.Error()
	}
	r.Open, r.Reasons, r.Moves = len(conns), map[string]int{}, s.anchored.Moves()
	for conn := range conns {
		if why := FallbackOf(conn); why != nil {
			r.Reasons[why.Reason().String()]++
		} else {
			r.Reasons[""]++
		}
	}
	r.Descriptors, r.Share = ration.Descriptors.Used(), ration.Descriptors.Share()
	return r
}

// A limited is such a process, as its test sees it.
type limited struct {
	*copies.Process
	t *testing.T
	// addr is that of its first listener.
	addr string
}

func startLimited(t *testing.T, first order) limited {
	cmd := copies.Command(envLimited+"=1", "MALLOC_ARENA_MAX=1") // a new thread then maps little
	cmd.Args = append(cmd.Args, "-test.run=^TestLimited$")
	p, err := copies.Start(cmd)
	require.NoError(t, err)
	t.Cleanup(func() {
		p.Kill()
		_ = p.Close()
	})
	l := limited{Process: p, t: t}
	if addrs := l.do(first).Addrs; len(addrs) > 0 {
		l.addr = addrs[0]
	}
	return l
}

func descriptors(n uint64) map[int]uint64 { return map[int]uint64{unix.RLIMIT_NOFILE: n} }

func (l limited) try(o order) status {
	l.t.Helper()
	require.NoError(l.t, copies.Send(l.Channel, o))
	s, err := copies.Receive[status](l.Channel)
	require.NoError(l.t, err)
	return s
}

func (l limited) do(o order) status {
	l.t.Helper()
	s := l.try(o)
	require.Empty(l.t, s.Error)
	return s
}

func (l limited) await(holds func(status) bool) status {
	l.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		s := l.do(order{})
		if holds(s) {
			return s
		}
		require.True(l.t, time.Now().Before(deadline), "%+v", s)
	}
}

func (l limited) countOpen() int {
	all, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", l.Cmd.Process.Pid))
	require.NoError(l.t, err)
	return len(all)
}

// visit connects from n hosts, one after another, and uses each connection once.
func (l limited) visit(n int, network string, transports ...Transport) (conns []net.Conn) {
	l.t.Helper()
	for range n {
		cfg := patient
		cfg.Transports = transports
		peer := newPeer(l.t)
		peer.firstAnswerWait = patience
		conn, err := peer.Dial(network, l.addr, cfg)
		conns = append(conns, closing(l.t, conn, err))
		require.NoError(l.t, bounce(conn, 1))
	}
	return conns
}

// fill connects with package net until Accept fails.
func (l limited) fill(n int) (conns []net.Conn, last status) {
	for range n {
		conn, err := net.Dial("tcp", l.addr)
		conns = append(conns, closing(l.t, conn, err))
	}
	return conns, l.await(func(s status) bool { return s.AcceptError != "" })
}

// bounce checks that size bytes come back.
func bounce(conn net.Conn, size int) error {
	sent, got, wrote := make([]byte, size), make([]byte, size), make(chan error, 1)
	_, _ = rand.Read(sent)
	_ = conn.SetDeadline(time.Now().Add(patience))
	go func() { wrote <- send(conn, sent...) }()
	_, err := io.ReadFull(conn, got)
	if err = errors.Join(err, <-wrote); err == nil && !bytes.Equal(sent, got) {
		return errors.New("other bytes came back")
	}
	return err
}

// useUntilOn keeps a connection busy until it has a transport.
func useUntilOn(t *testing.T, conn net.Conn, want Transport) {
	t.Helper()
	for deadline := time.Now().Add(patience); TransportOf(conn) != want; time.Sleep(time.Millisecond) {
		require.NoError(t, bounce(conn, 100))
		require.True(t, time.Now().Before(deadline), "fallback: %v", FallbackOf(conn))
	}
	require.NoError(t, bounce(conn, 100_000))
}

func countOn(transport Transport, conns []net.Conn) (n int) {
	for _, conn := range conns {
		if TransportOf(conn) == transport {
			n++
		}
	}
	return n
}
