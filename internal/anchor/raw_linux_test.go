package anchor_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// A divertedReader reads as gRPC does, in a program whose syscall.Read is patched.
type divertedReader struct {
	raw      syscall.RawConn
	diverted int
}

func (d *divertedReader) Read(p []byte) (n int, err error) {
	waitErr := d.raw.Read(func(fd uintptr) bool {
		var handled bool
		if n, err, handled = anchor.ReadDiverted(int(fd), p); !handled {
			n, err = syscall.Read(int(fd), p)
		} else if n > 0 {
			d.diverted += n
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	if waitErr == nil && err == nil && n == 0 {
		return 0, io.EOF
	}
	return max(n, 0), errors.Join(waitErr, err)
}

// awaitDiversion has the second end read until its bytes need no copy. That takes
// a call of the function that finds nothing, and is not held up.
func (r *rig) awaitDiversion(p *pair, reader *divertedReader) {
	r.await("a diverted read", func() bool {
		time.AfterFunc(time.Millisecond, func() { _, _ = p.ends[0].Write([]byte("a")) })
		r.expect(reader, []byte("a"))
		return reader.diverted > 0
	})
}

func TestDivertedRawReadsMoveToThePathAndNeedNoCopy(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	reader := &divertedReader{raw: p.ends[1].DivertedSyscallConn()}
	require.NoError(t, reader.raw.Control(func(uintptr) {}))
	r.write(p.ends[0], []byte("before any wait"))
	r.expect(reader, []byte("before any wait"))

	r.awaitDiversion(p, reader)
	data := testbed.Bytes(3, 4<<20)
	written := testbed.Go(func() error {
		for p.conn(0).Stats().Carrier != "shm" {
			if _, err := p.ends[0].Write([]byte{0}); err != nil {
				return err
			}
			time.Sleep(time.Millisecond)
		}
		return errors.Join(errOf(p.ends[0].Write(data)), p.ends[0].CloseWrite())
	})
	got, err := io.ReadAll(reader)
	require.NoError(t, errors.Join(err, testbed.Await(t, written)))
	assert.True(t, bytes.Equal(data, got[len(got)-len(data):]))
	assert.Greater(t, reader.diverted, len(data)*9/10)
}

func TestAnotherFunctionStillSeesTheStream(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	reader := &divertedReader{raw: p.ends[1].DivertedSyscallConn()}
	r.awaitDiversion(p, reader)
	r.write(p.ends[0], []byte("cd"))
	peeked := make([]byte, 2)
	require.NoError(t, reader.raw.Read(func(fd uintptr) bool {
		_, _, _ = unix.Recvfrom(int(fd), peeked, unix.MSG_PEEK)
		return true
	}))
	assert.Equal(t, "cd", string(peeked))
	r.expect(reader, []byte("cd"))
}

func TestAStandInCarriesNothingToTheNextConnection(t *testing.T) {
	r := newSHMRig(t)
	first, second := r.connect(), r.connect()
	r.moveToPath(first)
	r.moveToPath(second)
	for _, misuse := range []func(fd int){
		func(int) {},
		func(fd int) { _, _ = unix.Write(fd, []byte("reply")) },
		func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RD) },
		func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_WR) },
	} {
		r.write(first.ends[0], []byte("secret"))
		require.NoError(t, first.ends[1].DivertedSyscallConn().Read(func(fd uintptr) bool {
			misuse(int(fd))
			return true
		}))
		require.NoError(t, second.ends[1].DivertedSyscallConn().Read(func(fd uintptr) bool {
			assert.ErrorIs(t, errOf(unix.Read(int(fd), make([]byte, 1))), unix.EAGAIN)
			assert.NoError(t, errOf(unix.Write(int(fd), []byte("own"))))
			return true
		}))
		r.expect(first.ends[1], []byte("secret"))
		r.expect(second.ends[0], []byte("own"))
	}
	r.expect(first.ends[0], []byte("reply"))
}

func TestLooksKeepNoDescriptorForEachConnection(t *testing.T) {
	r := newSHMRig(t)
	var pairs []*pair
	for range 20 {
		pairs = append(pairs, r.connect())
		r.moveToPath(pairs[len(pairs)-1])
	}
	open := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	var kind int
	look := func(fd uintptr) bool {
		kind, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TYPE)
		return true
	}
	r.await("a call that is not held up", func() bool { // after which the function gets the shared socket
		require.NoError(t, pairs[0].ends[0].DivertedSyscallConn().Read(look))
		return kind == unix.SOCK_DGRAM
	})
	before := open()
	for _, p := range pairs {
		require.NoError(t, p.ends[0].DivertedSyscallConn().Read(look))
	}
	assert.LessOrEqual(t, open(), before+2)
}

func TestWritingToTheNumberWhileOnThePathGivesNoEOF(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	var number int
	require.NoError(t, p.ends[0].DivertedSyscallConn().Control(func(fd uintptr) { number = int(fd) }))
	r.send(p, 0, []byte("on the path"))
	require.NoError(t, errOf(unix.Write(number, []byte("lost"))))
	_ = p.ends[0].Close()
	_, err := io.ReadAll(p.ends[1])
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestCloseShowsARunningFunctionNoEOF(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	r.write(p.ends[0], []byte("a"))
	var closed <-chan error
	require.NoError(t, p.ends[1].DivertedSyscallConn().Read(func(fd uintptr) bool {
		closed = testbed.Go(p.ends[1].Close)
		var err error
		r.await("an end", func() bool {
			var n int
			n, err = unix.Read(int(fd), make([]byte, 1))
			return n <= 0 && !errors.Is(err, unix.EAGAIN)
		})
		assert.ErrorIs(t, err, unix.ECONNRESET, "the peer has not ended the stream")
		return true
	}))
	require.NoError(t, testbed.Await(t, closed))
}
