package beneath

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/rsock"
)

// Where one end forbids TCP, the path is bare, and no descriptor has the stream. But
// gRPC reads every *net.TCPConn through RawConn.Read and syscall.Read. So that function
// is given a token: a number that only syscall.Read knows. Other calls fail with EBADF.

// The tokens are the highest numbers of an int32. No process has two billion descriptors.
const (
	tokenCount = 1 << 26
	firstToken = 1<<31 - tokenCount
)

var errBare = fmt.Errorf("TCP is forbidden, so no descriptor has the stream: %w", errors.ErrUnsupported)

var (
	lastToken atomic.Uint32
	// tokens has the *stream.Stream of each token, while its function runs.
	tokens sync.Map
)

type bareRawConn struct {
	path *rsock.Conn
	tcp  *net.TCPConn
}

// Control is for socket options, and gives the connection that holds the addresses.
func (c *bareRawConn) Control(f func(fd uintptr)) error {
	raw, err := c.tcp.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(f)
}

func (c *bareRawConn) Write(func(fd uintptr) bool) error { return errBare }

func (c *bareRawConn) Read(f func(fd uintptr) (done bool)) error {
	defer runtime.KeepAlive(c.path)
	s := (*stream.Handle)(c.path).Stream()
	token := firstToken + int(lastToken.Add(1)%tokenCount)
	tokens.Store(token, s)
	defer tokens.Delete(token)
	for wait := false; ; wait = true {
		// The end of the stream is for f to find.
		if _, err := s.Readable(wait); errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if f(uintptr(token)) {
			return nil
		}
	}
}

// readBare is read(2) on a token.
func readBare(token int, p []byte) (n int, err error, handled bool) { //nolint:staticcheck // as ReadDescriptor
	found, ok := tokens.Load(token)
	if !ok {
		return 0, nil, false
	}
	s := found.(*stream.Stream)
	if ready, _ := s.Readable(false); !ready {
		return -1, syscall.EAGAIN, true
	}
	switch n, err = s.Read(p); {
	case err == nil || errors.Is(err, io.EOF):
		return n, nil, true
	case errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded): // RawConn.Read reports these
		return -1, syscall.EAGAIN, true
	}
	errno := syscall.ECONNRESET
	errors.As(err, &errno)
	return -1, errno, true
}
