package shm

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A bell is the owner's half of a doorbell.
type bell struct {
	state *bellState
	seen  atomic.Uint32
}

func (b *bell) arm()    { b.state.armed.Store(1) }
func (b *bell) disarm() { b.state.armed.Store(0) }

// rang says whether there was a ring since it was last asked. Whoever hears so must act on it.
func (b *bell) rang() bool {
	rings := b.state.rings.Load()
	return b.seen.Load() != rings && b.seen.Swap(rings) != rings
}

// claim disarms the bell, and says whether it falls to the caller to ring it.
func (s *bellState) claim() bool { return s.armed.Load() != 0 && s.armed.Swap(0) != 0 }

// A ringer is the other half of the peer's bell. It rings on the link's socket, unless
// the peer has sent it a wire.
type ringer struct {
	state *bellState
	link  *link

	mu sync.Mutex
	// wire is -1 for none. The peer may still have it, so nothing depends on its flags.
	wire int
}

// ring wakes the peer if it has armed its bell.
func (r *ringer) ring() {
	if r.state.armed.Load() != 0 {
		r.ringArmed()
	}
}

// ringArmed is apart so that ring is inlined.
func (r *ringer) ringArmed() {
	if !r.state.claim() {
		return
	}
	r.state.rings.Add(1)
	if !r.ringWire() {
		_ = r.link.socket.file.Raw.Control(func(socket uintptr) { _ = sendRing(socket) })
	}
}

// sendRing finds a socket full only while its reader has yet to look at the bells.
func sendRing(socket uintptr) unix.Errno {
	ring := ringMessage
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, socket, uintptr(unsafe.Pointer(&ring)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return errno
}

// peek reads into a buffer without taking anything. It comes before a read because to read
// a passed descriptor is to close it, which can block. more says that there is one.
func peek(socket uintptr, into []byte) (n int, more bool, errno unix.Errno) {
	vector := unix.Iovec{Base: &into[0]}
	vector.SetLen(len(into))
	message := unix.Msghdr{Iov: &vector, Iovlen: 1}
	size, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, socket, uintptr(unsafe.Pointer(&message)), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return int(size), message.Flags&unix.MSG_CTRUNC != 0, errno
}

// skip takes what peek has shown.
func skip(socket uintptr, peeked []byte) {
	_, _, _ = unix.RawSyscall(unix.SYS_READ, socket, uintptr(unsafe.Pointer(&peeked[0])), uintptr(len(peeked)))
}
