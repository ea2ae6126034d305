package shm

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A bell is the waiting half of a doorbell: one end of a socket pair, watched by
// Go's poller. The peer has the other end, and sends a byte for each ring.
//
// A socket tells the scheduler that its writer may be about to sleep, so the reader
// can take over the writer's core, as on TCP. An eventfd does not.
type bell struct {
	state *bellState
	file  pollfile.File
	seen  uint32
	// broken is told of a peer that misuses the socket.
	broken func(error)
	// rang is hasRung, bound once so that wait allocates nothing.
	rang func(uintptr) bool
}

// A drain makes up to drainReads of drainSize. On Linux one takes all that a socket
// with the default buffer holds. On gVisor each takes one ring.
const drainReads, drainSize = 4, 512

// open returns the peer's end, for the caller to close. The bell's own is never shared.
func (b *bell) open(state *bellState, broken func(error)) (peerEnd int, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, systemError("socketpair", err)
	}
	// Otherwise a read drops urgent data that drain has not looked at.
	_ = unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
	b.state, b.broken, b.rang = state, broken, b.hasRung
	if b.file, err = pollable(pair[0]); err != nil {
		closeAll(pair[1])
		return -1, err
	}
	return pair[1], nil
}

// pollable hands a non-blocking descriptor to Go's poller, or closes it.
func pollable(fd int) (pollfile.File, error) {
	file, err := pollfile.New(fd, "shm")
	if err != nil {
		err = epollWatches.Reached(err)
	}
	return file, err
}

func (b *bell) hasRung(socket uintptr) bool {
	// The socket is emptied before a sleep, so that the next ring finds room. A ring
	// that goes with the rest, or that found none, has been counted by then.
	if b.state.rings.Load() == b.seen && !b.drain(socket) {
		return true // too early, which is harmless: the next wait goes on
	}
	rings := b.state.rings.Load()
	rang := rings != b.seen
	b.seen = rings
	return rang
}

// drain discards rings, and reports false if there may be more. It looks first,
// because to read a passed descriptor is to close it, which can block.
func (b *bell) drain(socket uintptr) bool {
	var rings [drainSize]byte
	into := unix.Iovec{Base: &rings[0], Len: drainSize}
	message := unix.Msghdr{Iov: &into, Iovlen: 1}
	for range drainReads {
		n, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, socket, uintptr(unsafe.Pointer(&message)), unix.MSG_PEEK)
		if errno != 0 || n == 0 {
			return true
		}
		if message.Flags&unix.MSG_CTRUNC != 0 {
			b.broken(violation("it sent descriptors to a doorbell"))
			return true
		}
		_, _, _ = unix.RawSyscall(unix.SYS_READ, socket, uintptr(unsafe.Pointer(&rings)), n)
	}
	return false
}

func (b *bell) arm()    { b.state.armed.Store(1) }
func (b *bell) disarm() { b.state.armed.Store(0) }

// wait parks until the bell has rung, or wake was called, since the last wait.
func (b *bell) wait() error { return b.file.Wait(b.rang) }
func (b *bell) wake()       { b.file.Wake() }

// close is harmless for a bell that was never opened. It drops any descriptors that
// the peer has sent, so it can linger.
func (b *bell) close() { _ = b.file.Close() }

// claim disarms the bell, and says whether it falls to the caller to ring it.
func (s *bellState) claim() bool { return s.armed.Load() != 0 && s.armed.Swap(0) != 0 }

// A ringer is the other half of the peer's bell. The peer may still have the socket,
// so nothing depends on its flags.
type ringer struct {
	state  *bellState
	socket int
	// keepsCore says whether this end is likely to work on after a ring.
	keepsCore func() bool
}

// open leaves passed to the caller.
func (r *ringer) open(state *bellState, passed int, keepsCore func() bool) error {
	// A send on any other kind could wait for a lock that the peer holds.
	if domain, err := unix.GetsockoptInt(passed, unix.SOL_SOCKET, unix.SO_DOMAIN); err != nil || domain != unix.AF_UNIX {
		return violation("its doorbell is not a Unix socket")
	}
	fd, err := unix.FcntlInt(uintptr(passed), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return systemError("fcntl", err)
	}
	r.state, r.socket, r.keepsCore = state, fd, keepsCore
	return nil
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
	if r.keepsCore() {
		// This rouses the peer's thread without the hint that would queue it behind
		// this one. It ends a direction that is not in use, and can be repeated.
		_, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(r.socket), unix.SHUT_RD, 0)
	}
	var ring byte
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(r.socket), uintptr(unsafe.Pointer(&ring)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

// turnMessages is the most that pass between the rings of ends that take turns.
const turnMessages = 4

// busySinceRing is asked at each ring. It says whether the link has carried more
// since the last than ends that take turns do, or is sending even now.
func (l *link) busySinceRing() bool {
	if !l.tx.mu.TryLock() {
		return true
	}
	defer l.tx.mu.Unlock()
	before := l.messagesAtRing
	l.messagesAtRing = l.tx.sent + l.rx.head.Load()
	return l.messagesAtRing-before > turnMessages
}

// close can linger, as a bell's can.
func (r *ringer) close() {
	if r.state != nil {
		closeAll(r.socket)
	}
}
