package kills

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var (
	killCount = flag.Int("kills", 0, "how many peers to kill (default 1000, or 150 with -race or -short)")
	seed      = flag.Uint64("seed", 1, "fixes the traffic and the moments of the kills, but not the scheduling")
)

// lanes is how many victims live at a time.
const lanes = 3

// ownNetwork starts loopback addresses that no other test listens on, so that a
// dial to a dead victim reaches nobody else.
var ownNetwork = fmt.Sprintf("127.%d.%d.", 128|os.Getpid()>>8&127, os.Getpid()&255)

// A survivor outlives every victim, with one listener for all that dial.
type survivor struct {
	t       *testing.T
	ln      net.Listener
	victims []victim
	// whole and broken count connections by how they ended.
	whole, broken atomic.Int64
}

func TestKillsAtRandomMoments(t *testing.T) {
	count := *killCount
	if count == 0 {
		if count = 1000; race.Enabled || testing.Short() {
			count = 150
		}
	}
	before := leakcheck.Take()
	ln, err := rnet.Listen("shm", ownNetwork+"1:0")
	require.NoError(t, err)
	s := &survivor{t: t, ln: ln, victims: make([]victim, count)}
	for i := range s.victims {
		s.victims[i].dueForKill = make(chan struct{})
	}
	served := testbed.Go(func() error {
		serve(ln, s.handle)
		return nil
	})
	var running sync.WaitGroup
	for lane := range lanes {
		running.Go(func() {
			for number := lane; number < count && !t.Failed(); number += lanes {
				assert.NoError(t, s.outlive(number, fmt.Sprint(ownNetwork, 2+lane, ":0")), "victim %d of seed %d", number, *seed)
			}
		})
	}
	running.Wait()

	require.NoError(t, ln.Close())
	require.NoError(t, testbed.Await(t, served))
	t.Logf("%d kills broke %d connections, and %d ended whole", count, s.broken.Load(), s.whole.Load())
	assert.NotZero(t, s.broken.Load())
	assert.NotZero(t, s.whole.Load())

	require.NoError(t, before.Restored())
	assert.Empty(t, linesWith(t, "/proc/self/maps", "memfd:"), "shared memory still mapped")
	assert.Empty(t, linesWith(t, "/proc/net/unix", "/"+ownNetwork), "socket names still held")
}

// outlive starts a victim, kills it, and waits for the calls that it blocked.
func (s *survivor) outlive(number int, listenAt string) error {
	v := &s.victims[number]
	// Half die after a count of bytes, so that a slow machine still kills in
	// mid-stream, and half by the clock, which reaches into the rendezvous.
	afterBytes, dials := number&1 == 0, number&2 == 0
	killer := dice(number, -1)
	v.awaited.Store(1 + killer.Int64N(1<<(10+killer.IntN(11))))
	verb, address := "listen", listenAt
	if dials {
		verb, address = "dial", s.ln.Addr().String()
	}
	if err := v.start(verb, number, address); err != nil {
		return err
	}
	var clients sync.WaitGroup
	for i := 0; !dials && i < dialers; i++ {
		clients.Go(func() {
			for dice := dice(number, i); !v.doomed.Load() && !s.t.Failed(); {
				conn, err := rnet.Dial("shm", v.address)
				if err == nil {
					err = request(conn, newOrder(number, dice), v.progress)
				}
				s.judge(err, v.doomed.Load())
			}
		})
	}
	var stalled error
	if afterBytes {
		stalled = within(v.dueForKill, "no traffic")
	} else {
		time.Sleep(time.Duration(killer.Int64N(int64(4*time.Millisecond))) >> killer.IntN(4))
	}
	killErr := v.kill()
	freed := make(chan struct{})
	go func() {
		clients.Wait()
		close(freed)
	}()
	return errors.Join(stalled, killErr, within(freed, "calls still blocked"))
}

func within(event <-chan struct{}, complaint string) error {
	select {
	case <-event:
		return nil
	case <-time.After(testbed.Patience):
		return fmt.Errorf("%s after %v", complaint, testbed.Patience)
	}
}

func (s *survivor) handle(conn net.Conn) {
	o, err := readOrder(conn)
	if err != nil {
		s.judge(err, true) // it has not said whose it is
		return
	}
	v := &s.victims[o.Victim]
	err = respond(conn, o, v.progress)
	s.judge(err, v.doomed.Load())
}

// judge allows the errors that TCP gives for a killed peer.
func (s *survivor) judge(err error, doomed bool) {
	if err == nil {
		s.whole.Add(1)
		return
	}
	s.broken.Add(1)
	asTCP := errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) ||
		errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOTCONN)
	if !doomed || !asTCP || errors.Is(err, errBrokenPromise) || errors.Is(err, syscall.EPROTO) {
		s.t.Errorf("peer killed: %v; error: %v", doomed, err)
	}
}

func linesWith(t *testing.T, path, text string) (found []string) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	for line := range strings.Lines(string(content)) {
		if strings.Contains(line, text) {
			found = append(found, line)
		}
	}
	return found
}

func TestStoppedPeerIsNotDead(t *testing.T) {
	// The pause is many keepalive periods, and longer than Close's patience.
	const keepAlive, pause = 20 * time.Millisecond, 2500 * time.Millisecond
	var v victim
	require.NoError(t, v.start("listen", 0, ownNetwork+"1:0"))
	defer func() { assert.NoError(t, v.kill()) }()
	dialer := rnet.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: keepAlive, Interval: keepAlive, Count: 1}}
	dial := func() net.Conn {
		conn, err := dialer.Dial("shm", v.address)
		require.NoError(t, err)
		return conn
	}
	run := func(conn net.Conn, size uint64, progress func(int)) <-chan error {
		return testbed.Go(func() error { return request(conn, order{Seed: size, Size: size}, progress) })
	}
	busy, late, idle := dial(), dial(), dial()

	// The reader stops the peer, so most of the stream is yet to come.
	stopped := make(chan error, 1)
	stop := sync.OnceFunc(func() { stopped <- suspend(v.Cmd.Process) })
	busyDone := run(busy, 32<<20, func(int) { stop() })
	require.NoError(t, testbed.Await(t, stopped))
	lateDone := run(late, 1<<20, func(int) {})
	select {
	case err := <-busyDone:
		require.FailNow(t, "a transfer ended while its peer was stopped", "%v", err)
	case err := <-lateDone:
		require.FailNow(t, "a transfer ended while its peer was stopped", "%v", err)
	case <-time.After(pause):
	}
	require.NoError(t, v.Cmd.Process.Signal(syscall.SIGCONT))

	assert.NoError(t, testbed.Await(t, busyDone), "in mid-stream at the stop")
	assert.NoError(t, testbed.Await(t, lateDone), "begun during the stop")
	assert.NoError(t, testbed.Await(t, run(idle, 1000, func(int) {})), "idle throughout")
}
