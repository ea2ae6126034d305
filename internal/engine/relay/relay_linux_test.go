package relay

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const segment = 64 << 10

// A fake is a connection that counts its loans, and the bytes that went by them.
type fake struct {
	bytes.Buffer
	loans  atomic.Int32
	direct int
	// wrote hears of each write.
	wrote func()
}

func (f *fake) Write(p []byte) (int, error) {
	if f.wrote != nil {
		defer f.wrote()
	}
	return f.Buffer.Write(p)
}

type fakeLoan struct {
	*fake
	data []byte
}

func (f *fake) lend(data []byte) fakeLoan {
	f.loans.Add(1)
	return fakeLoan{f, data}
}

func (f *fake) Reserve(bool) Room { return f.lend(make([]byte, segment)) }
func (f *fake) AwaitBytes() int   { return f.Len() }

func (f *fake) Take() Taken {
	data := f.Next(segment)
	f.direct += len(data)
	return f.lend(data)
}

func (f *fake) Unread(data []byte) { f.Buffer = *bytes.NewBuffer(slices.Concat(data, f.Bytes())) }

func (l fakeLoan) Bytes() []byte    { return l.data }
func (l fakeLoan) Slices() [][]byte { return [][]byte{l.data[:100], l.data[100:]} }
func (l fakeLoan) Cancel()          { l.loans.Add(-1) }
func (l fakeLoan) Free()            { l.loans.Add(-1) }

func (l fakeLoan) Send(n int) (int, error) {
	l.Cancel()
	l.direct += n
	return l.Write(l.data[:n])
}

func pattern(n int) []byte { return bytes.Repeat([]byte("0123456"), n/7+1)[:n] }

func tempFile(t *testing.T, data []byte) *os.File {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, data, 0o600))
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func sockets(t *testing.T, kind int) (ends [2]net.Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind, 0)
	require.NoError(t, err)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i], err = net.FileConn(file)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		t.Cleanup(func() { _ = ends[i].Close() })
	}
	return ends
}

type readerFrom struct{ *fake }

func (r readerFrom) ReadFrom(from io.Reader) (int64, error) { return ReadFrom(r.fake, r.fake, from) }

func TestOnlyStoredBytesAreReadInPlace(t *testing.T) {
	data := pattern(3*segment + 100)
	for name, c := range map[string]struct {
		r      io.Reader
		direct int
	}{
		"file":         {tempFile(t, data), 3 * segment},
		"limited file": {io.LimitReader(tempFile(t, pattern(5*segment)), int64(len(data))), 3 * segment},
		"memory":       {io.LimitReader(bytes.NewReader(data), 1<<30), 3 * segment},
		"wrapper":      {struct{ io.ReadSeeker }{tempFile(t, data)}, 0},
	} {
		f := new(fake)
		n, err := io.Copy(readerFrom{f}, c.r)
		require.NoError(t, err, name)
		assert.EqualValues(t, len(data), n, name)
		assert.True(t, bytes.Equal(data, f.Bytes()), name)
		assert.Equal(t, c.direct, f.direct, name)
		assert.Zero(t, f.loans.Load(), name)
	}
}

func TestSocketIsReadInPlaceOnlyAfterALongRead(t *testing.T) {
	ends, sizes := sockets(t, unix.SOCK_STREAM), []int{10, 20, 9000, 9001, 30, 40}
	f := new(fake)
	f.wrote = func() {
		if len(sizes) == 0 {
			_ = ends[0].Close()
			return
		}
		_, err := ends[0].Write(pattern(sizes[0]))
		assert.NoError(t, err)
		sizes = sizes[1:]
	}
	f.wrote()
	n, err := ReadFrom(f, f, ends[1])
	require.NoError(t, err)
	assert.EqualValues(t, 18_101, n)
	assert.Equal(t, 9001+30, f.direct)
	assert.Zero(t, f.loans.Load())
}

func TestFileIsWrittenInPlace(t *testing.T) {
	data, file, f := pattern(2*segment+100), tempFile(t, nil), new(fake)
	_, _ = f.Write(data)
	n, err := WriteTo(file, f, f)
	require.NoError(t, err)
	assert.EqualValues(t, len(data), n)
	assert.Equal(t, 2*segment, f.direct)
	got, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}

// A spy is what WriteTo waits in, once the socket has no room.
type spy struct{ waits func() }

func (s spy) Write(p []byte) (int, error) {
	s.waits()
	return 0, io.ErrClosedPipe
}

func TestFullSocketHoldsNoLoan(t *testing.T) {
	data, ends, f := pattern(64*segment), sockets(t, unix.SOCK_STREAM), new(fake)
	_, _ = f.Write(data)
	out := outflow{w: ends[0], conn: f, own: f}
	out.pass = (&outflow{w: ends[0], own: f}).choosePass()
	out.w = spy{func() { assert.Zero(t, f.loans.Load()) }}
	n, err := untilEOF(out.step)
	require.ErrorIs(t, err, io.ErrClosedPipe)
	require.Positive(t, n)
	require.NoError(t, ends[0].Close())
	got, err := io.ReadAll(io.MultiReader(ends[1], f))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}

func TestOnlyStreamSocketsAreUsedDirectly(t *testing.T) {
	stream := sockets(t, unix.SOCK_STREAM)[0]
	assert.NotNil(t, socketOf(stream))
	assert.Nil(t, socketOf(struct{ *net.UnixConn }{stream.(*net.UnixConn)}))
	assert.Nil(t, socketOf(sockets(t, unix.SOCK_DGRAM)[0]))
}
