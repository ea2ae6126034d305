package shm

import (
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// A wire is a socket pair that carries the rings of one busy CQ bell. Its waiter is
// woken by Go's poller itself, and its ringer can choose the hint that the scheduler gets.
// A link works without one, so either end may refuse or close it at any time.

const (
	// A wire takes busyWakes in one sweep, and up to crowdedWakes more as they run out.
	// It is kept for as many messages.
	busyWakes, crowdedWakes = 16, 256
	// turnMessages is the most that pass between the rings of ends that take turns.
	turnMessages = 4
	// A drain makes up to drainReads of drainSize. On Linux one takes all that a socket
	// with the default buffer holds. On gVisor each takes one ring.
	drainReads, drainSize = 4, 512
)

// wireEnds counts those of the process, of either kind.
var wireEnds atomic.Int64

// maxWireEnds is enough for both directions of as many links as can be busy at once.
func maxWireEnds() int64 { return max(4*int64(runtime.GOMAXPROCS(0)), 16) }

func earnsWire(wakes int) bool {
	return wakes >= busyWakes && int64(wakes-busyWakes) >= crowdedWakes*wireEnds.Load()/maxWireEnds()
}

// takeWireEnd leaves most of the share of descriptors to links.
func takeWireEnd() bool {
	if wireEnds.Add(1) <= min(maxWireEnds(), ration.Descriptors.Share()/4) && ration.Descriptors.Take(1) {
		return true
	}
	wireEnds.Add(-1)
	return false
}

func giveWireEnd() {
	wireEnds.Add(-1)
	ration.Descriptors.Give(1)
}

// dropWires gives back the descriptors that the link can do without.
func (l *link) dropWires() {
	l.cqBell.dropWire()
	l.peerCQ.dropWire()
}

// An ownWire is the waiting end of a wire, which is never shared.
type ownWire struct {
	link *link
	file pollfile.File
	// hungUp belongs to the waiter.
	hungUp bool
	// rang is hasRung, bound once so that wait allocates nothing.
	rang func(uintptr) bool
}

// offerWire sends the peer the other end of a new wire, or returns nil.
func (l *link) offerWire() *ownWire {
	if l.ended() || !takeWireEnd() {
		return nil
	}
	w := &ownWire{link: l}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer closeAll(pair[1]) // only this end can send to it, so it cannot linger
		// Otherwise a read drops urgent data that drain has not looked at.
		_ = unix.SetsockoptInt(pair[0], unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
		w.file, err = pollfile.New(pair[0], "shm")
	}
	if err != nil {
		giveWireEnd()
		return nil
	}
	if l.socket.send([]byte{wireMessage}, pair[1]) != nil {
		w.close()
		return nil
	}
	w.rang = w.hasRung
	l.stir()
	return w
}

// wait returns after a ring or a Wake, and says whether the wire is still of use.
func (w *ownWire) wait() bool { return w.file.Wait(w.rang) == nil && !w.hungUp }

func (w *ownWire) hasRung(socket uintptr) bool {
	// The socket is emptied before a sleep, so that the next ring finds room. A ring
	// that goes with the rest, or that found none, has been counted by then.
	b := &w.link.cqBell
	return b.rang() || !w.drain(socket) || b.rang()
}

// drain discards rings, and reports false if there may be more, or never will be.
func (w *ownWire) drain(socket uintptr) bool {
	var rings [drainSize]byte
	for range drainReads {
		n, more, errno := peek(socket, rings[:])
		if errno == unix.EAGAIN {
			return true
		}
		if more {
			w.link.end(violation("it sent descriptors to a doorbell"))
		}
		if w.hungUp = more || n <= 0; w.hungUp {
			return false
		}
		skip(socket, rings[:n])
	}
	return false
}

// close fails the peer's next ring, even while a forked child holds a copy of the socket.
// It drops any descriptors that the peer has sent, which falls to the file's last user.
func (w *ownWire) close() {
	_ = w.file.Raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RD) })
	_ = w.file.Raw.Read(func(uintptr) bool { return true }) // the shutdown ends a wait
	withoutLingering(func() { _ = w.file.Close() })
	giveWireEnd()
}

// takeWire leaves passed to the caller.
func (r *ringer) takeWire(passed int) error {
	// A send on any other kind could wait for a lock that the peer holds.
	if domain, err := unix.GetsockoptInt(passed, unix.SOL_SOCKET, unix.SO_DOMAIN); err != nil || domain != unix.AF_UNIX {
		return violation("its doorbell is not a Unix socket")
	}
	if r.dropWire(); !takeWireEnd() {
		return nil
	}
	wire, err := unix.FcntlInt(uintptr(passed), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		giveWireEnd()
		return nil //nolint:nilerr // the link goes on without
	}
	r.mu.Lock()
	r.wire = wire
	r.mu.Unlock()
	r.link.stir()
	return nil
}

// ringWire says whether there was a wire to ring on, whose owner still listens.
func (r *ringer) ringWire() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.wire < 0 {
		return false
	}
	// A socket tells the scheduler that its writer may be about to sleep, so the reader
	// can take over the writer's core, as on TCP. A shutdown rouses the reader without that
	// hint. It ends a direction that is not in use, and can be repeated.
	if r.link.busySinceRing() {
		_, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(r.wire), unix.SHUT_RD, 0)
	}
	errno := sendRing(uintptr(r.wire))
	return errno == 0 || errno == unix.EAGAIN
}

func (r *ringer) dropWire() {
	r.mu.Lock()
	wire := r.wire
	r.wire = -1
	r.mu.Unlock()
	if wire >= 0 {
		closePassed([]int{wire})
		giveWireEnd()
	}
}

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
