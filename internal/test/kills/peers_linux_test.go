package kills

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// peerVariable makes the test binary one end of a connection of network tcp. Its
// parent sends it a plan.
const peerVariable = "RNET_TEST_PEER"

// A plan is one direction of a connection, which carries the stream of Seed.
type plan struct {
	// Address is dialed. Without one the peer listens, and says where.
	Address string
	// Plain uses package net, and Reads makes the peer the reader.
	Plain, Reads bool
	// Moved brings the direction onto the path before the stream starts.
	Moved bool
	Seed  uint64

	// The writer must get Size bytes out, in Writes of Chunk, or for zero of random sizes.
	Size, Chunk int
	// Fills goes on writing until a Write blocks.
	Fills bool
	// Waits makes the writer say that it is ready, and wait for a word before the stream.
	Waits bool
	// Closes calls Close before the exit, and Stays puts the exit off until the input ends.
	Closes, Stays bool
	// Tally names a file in which to keep the count that Writes have returned.
	Tally string
}

// A delivery is what a reader got. End is empty for EOF.
type delivery struct {
	Bytes int
	End   string
}

func startPeer(t *testing.T, p plan) *child.Process {
	peer, err := child.Start(child.Command(peerVariable+"=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0"))
	require.NoError(t, err)
	t.Cleanup(func() {
		peer.Kill()
		_ = peer.Close()
	})
	require.NoError(t, child.Send(peer.Channel, p))
	return peer
}

func hear[T any](t *testing.T, peer *child.Process) T {
	t.Helper()
	message, err := child.Receive[T](peer.Channel)
	require.NoError(t, err, "the peer's own line says why")
	return message
}

// playPeer does not close its connection unless the plan says so.
func playPeer() error {
	parent := child.Parent()
	p, err := child.Receive[plan](parent)
	if err != nil {
		return err
	}
	conn, err := p.connect(parent)
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(conn) // the collector would close it
	if !p.Reads {
		return p.write(conn, parent)
	}
	if err := p.followToPath(conn); err != nil {
		return err
	}
	var got delivery
	if got.Bytes, err = readPrefix(conn, p.Seed, func(int) {}); err != nil {
		got.End = err.Error()
	}
	return child.Send(parent, got)
}

func (p plan) connect(parent *child.Channel) (net.Conn, error) {
	dial, listen := (&rnet.Dialer{NegotiationTimeout: testbed.Patience}).Dial, rnet.Listen
	if p.Plain {
		dial, listen = net.Dial, net.Listen
	}
	if p.Address != "" {
		return dial("tcp", p.Address)
	}
	ln, err := listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	if err := child.Send(parent, ln.Addr().String()); err != nil {
		return nil, err
	}
	_ = ln.(rnet.Listener).SetDeadline(time.Now().Add(testbed.Patience))
	defer ln.Close()
	return ln.Accept()
}

// The writer sends pings, which the reader returns. The last has taken the path.
const ping, lastPing = 0, 1

func (p plan) leadToPath(conn net.Conn) error {
	_ = conn.SetReadDeadline(time.Now().Add(testbed.Patience))
	for message := []byte{ping}; p.Moved && message[0] != lastPing; {
		if stats, _ := rnet.StatsOf(conn); stats.Carrier == "shm" {
			message[0] = lastPing
		}
		_, err := conn.Write(message)
		if err == nil {
			_, err = io.ReadFull(conn, message)
		}
		if err != nil {
			return errors.Join(err, rnet.FallbackReason(conn))
		}
	}
	return nil
}

func (p plan) followToPath(conn net.Conn) error {
	_ = conn.SetReadDeadline(time.Now().Add(testbed.Patience))
	for message := []byte{ping}; p.Moved && message[0] != lastPing; {
		if _, err := io.ReadFull(conn, message); err != nil {
			return err
		}
		if _, err := conn.Write(message); err != nil {
			return err
		}
	}
	return nil
}

func (p plan) write(conn net.Conn, parent *child.Channel) error {
	written := new(atomic.Int64)
	err := p.leadToPath(conn)
	if err == nil && p.Tally != "" {
		written, err = mapTally(p.Tally)
	}
	if err == nil && p.Waits {
		_ = child.Send(parent, true) // the answer shows whether it went
		_, err = child.Receive[bool](parent)
	}
	if err == nil {
		err = p.writeStream(conn, written)
	}
	if err == nil && p.Closes {
		err = conn.Close()
	}
	if err != nil {
		return fmt.Errorf("after %d bytes: %w", written.Load(), err)
	}
	if p.Waits {
		err = child.Send(parent, written.Load())
	}
	if p.Stays {
		_, _ = child.Receive[bool](parent)
	}
	return err
}

func (p plan) writeStream(conn net.Conn, written *atomic.Int64) error {
	// blocked is how long a Write may wait before the connection counts as full.
	const blocked = 500 * time.Millisecond
	stream, dice, data := testbed.Stream(p.Seed), rand.New(rand.NewPCG(p.Seed, 0)), make([]byte, max(p.Chunk, maxRandomChunk))
	_ = conn.SetWriteDeadline(time.Now().Add(testbed.Patience))
	for {
		size, left := p.Chunk, p.Size-int(written.Load())
		if size == 0 {
			size = 1 + dice.IntN(maxRandomChunk>>dice.IntN(20))
		}
		switch {
		case left > 0:
			size = min(size, left)
		case p.Fills:
			_ = conn.SetWriteDeadline(time.Now().Add(blocked))
		default:
			return nil
		}
		_, _ = stream.Read(data[:size])
		n, err := conn.Write(data[:size])
		if written.Add(int64(n)); left <= 0 && errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// mapTally returns a count that outlives the process.
func mapTally(path string) (*atomic.Int64, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, tallySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return (*atomic.Int64)(unsafe.Pointer(&memory[0])), nil
}

const tallySize, maxRandomChunk = 8, 1 << 20

// readPrefix checks what comes against a seed's stream. Its error is nil for EOF.
func readPrefix(conn net.Conn, seed uint64, progress func(total int)) (total int, err error) {
	stream, got, want := testbed.Stream(seed), make([]byte, 64<<10), make([]byte, 64<<10)
	for {
		n, err := conn.Read(got)
		_, _ = stream.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			return total, fmt.Errorf("%w: wrong bytes in %d at offset %d", errBrokenPromise, n, total)
		}
		if total += n; errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return total, err
		}
		progress(total)
	}
}

// suspend returns once the process has stopped.
func suspend(process *os.Process) error {
	var info unix.Siginfo
	err := process.Signal(syscall.SIGSTOP)
	for waiting := err == nil; waiting; waiting = errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, process.Pid, &info, unix.WSTOPPED, nil)
	}
	return err
}
