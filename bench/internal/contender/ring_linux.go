package contender

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	ringSize = 1 << 20
	// ringPiece is how much is copied before it is published, so that the two
	// ends' copies overlap.
	ringPiece = 32 << 10
	// linePair keeps the indexes apart even for an adjacent-line prefetcher.
	linePair = 128
)

// A ring carries bytes one way. Each index has one writer and only grows.
type ring struct {
	written atomic.Uint64
	_       [linePair - 8]byte
	read    atomic.Uint64
	_       [linePair - 8]byte
	data    [ringSize]byte
}

const ringPairSize = int(unsafe.Sizeof([2]ring{}))

// A ringConn is the least that a stream between processes can cost: it always
// spins, trusts its peer, and ignores deadlines. Its memory stays mapped until
// the process ends.
type ringConn struct {
	net.Conn // the rendezvous socket, whose end tells of the peer's
	in, out  *ring
	// The peer's indexes are loaded again only when these copies run out.
	seenWritten, seenRead uint64
	ended                 atomic.Bool
}

func newRingConn(socket net.Conn, memfd, side int) (net.Conn, error) {
	memory, err := unix.Mmap(memfd, 0, ringPairSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	rings := (*[2]ring)(unsafe.Pointer(&memory[0]))
	c := &ringConn{Conn: socket, in: &rings[side], out: &rings[1-side]}
	go func() {
		_, _ = socket.Read(make([]byte, 1))
		c.ended.Store(true)
	}()
	return c, nil
}

func (c *ringConn) Read(p []byte) (int, error) {
	at := c.in.read.Load()
	for c.seenWritten == at {
		ended := c.ended.Load()
		if c.seenWritten = c.in.written.Load(); ended && c.seenWritten == at {
			return 0, io.EOF
		}
	}
	n := copy(p, c.in.piece(at, c.seenWritten-at))
	c.in.read.Store(at + uint64(n))
	return n, nil
}

func (c *ringConn) Write(p []byte) (sent int, err error) {
	at := c.out.written.Load()
	for sent < len(p) {
		for at-c.seenRead == ringSize {
			if c.ended.Load() {
				return sent, io.ErrClosedPipe
			}
			c.seenRead = c.out.read.Load()
		}
		n := copy(c.out.piece(at, ringSize-(at-c.seenRead)), p[sent:])
		sent += n
		at += uint64(n)
		c.out.written.Store(at)
	}
	return sent, nil
}

// piece returns up to limit contiguous bytes from an index on.
func (r *ring) piece(at, limit uint64) []byte {
	start := at % ringSize
	return r.data[start:min(start+min(limit, ringPiece), ringSize)]
}

type ringListener struct{ net.Listener }

func listenRing(string) (net.Listener, error) {
	ln, err := listenUnix("")
	if err != nil {
		return nil, err
	}
	return ringListener{ln}, nil
}

func (l ringListener) Accept() (net.Conn, error) { return setUpRing(l.Listener.Accept, offerRing) }

func dialRing(address string) (net.Conn, error) {
	return setUpRing(func() (net.Conn, error) { return net.Dial("unix", address) }, takeRing)
}

func setUpRing(connect func() (net.Conn, error), setUp func(*net.UnixConn) (net.Conn, error)) (net.Conn, error) {
	socket, err := connect()
	if err != nil {
		return nil, err
	}
	c, err := setUp(socket.(*net.UnixConn))
	if err != nil {
		_ = socket.Close()
	}
	return c, err
}

func offerRing(socket *net.UnixConn) (net.Conn, error) {
	memfd, err := unix.MemfdCreate("ring", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	defer func() { _ = unix.Close(memfd) }()
	if err := unix.Ftruncate(memfd, int64(ringPairSize)); err != nil {
		return nil, os.NewSyscallError("ftruncate", err)
	}
	if _, _, err := socket.WriteMsgUnix([]byte{0}, unix.UnixRights(memfd), nil); err != nil {
		return nil, err
	}
	return newRingConn(socket, memfd, 0)
}

func takeRing(socket *net.UnixConn) (net.Conn, error) {
	control := make([]byte, unix.CmsgLen(4))
	_, n, _, _, err := socket.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			defer func() { _ = unix.Close(fds[0]) }()
			return newRingConn(socket, fds[0], 1)
		}
	}
	return nil, errors.New("the ring's server sent no memory")
}
