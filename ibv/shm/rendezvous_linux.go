package shm

import (
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"
)

// The listener counts its wait for a dialer in ticks, and looks for the hello in
// each. However long its own process is stopped, that costs one tick.
const (
	rendezvousTick  = 250 * time.Millisecond
	rendezvousTicks = 40
	// crowdedTicks is the wait while other dialers need the room.
	crowdedTicks = 3
)

// spoken returns the versions that are safe on this host.
func (p *Provider) spoken() (versions, error) {
	strict, err := p.strictOvercommit()
	if strict {
		return versions{committedVersion, committedVersion}, nil
	}
	return allVersions, err
}

func (l *link) committed() bool { return l.version == committedVersion }

// seals are those that a region has when it is offered.
func (l *link) seals() int {
	if l.committed() {
		return sizeSeals
	}
	return sizeSeals | unix.F_SEAL_SEAL
}

// meetListener is the dialer's half of the making of a link.
func (l *link) meetListener() error {
	spoken, err := l.provider.spoken()
	if err != nil {
		return err
	}
	if err := l.adopt(spoken); err != nil {
		return err
	}
	memfd, err := l.offer()
	defer closeAll(memfd)
	if err != nil || !l.committed() {
		return err
	}
	// The seal has to wait until the listener has mapped the region.
	_, fds, err := l.receiveWelcome(spoken)
	closePassed(fds)
	if err != nil {
		return err
	}
	return l.forbidHoles(&l.own, memfd)
}

// meetDialer is the listener's half.
func (l *link) meetDialer(ln *listener) error {
	spoken, err := l.provider.spoken()
	if err != nil {
		return err
	}
	l.version = spoken.oldest
	memfd, err := l.offer()
	defer closeAll(memfd)
	if err == nil {
		err = ln.awaitDialer(l.socket)
	}
	if err == nil {
		err = l.adopt(versions{l.version, l.version})
	}
	if err != nil || !l.committed() {
		return err
	}
	if err := l.forbidHoles(&l.own, memfd); err != nil {
		return err
	}
	return l.sendWelcome()
}

func (l *link) sendWelcome(fds ...int) error {
	return l.socket.send(hello{versions: versions{l.version, l.version}, spread: uint8(rand.Uint32())}.encode(), fds...)
}

// receiveWelcome leaves the descriptors to the caller, even after an error.
func (l *link) receiveWelcome(spoken versions) (h hello, fds []int, err error) {
	message, fds, err := l.socket.receive()
	if err == nil {
		h, err = parseWelcome(message, spoken)
	}
	return h, fds, err
}

// offer makes this end's region and sends it to the peer. The caller
// closes the region's descriptor, even after an error.
func (l *link) offer() (memfd int, err error) {
	if l.own, memfd, err = createRegion(l.provider.arenaSize, l.provider.spareSize, l.seals()); err != nil {
		return memfd, err
	}
	if l.committed() {
		if err := l.provider.commit(l.own.headerPages); err != nil {
			return memfd, err
		}
	}
	l.cqBell.state, l.controlBell.state = &l.own.cqBell, &l.own.controlBell
	if err := l.watchSocket(); err != nil {
		return memfd, err
	}
	return memfd, l.sendWelcome(memfd)
}

// adopt waits for the peer's offer and takes it up, in the oldest version that
// both speak.
func (l *link) adopt(spoken versions) error {
	h, fds, err := l.receiveWelcome(spoken)
	defer closePassed(fds)
	if err == nil {
		err = l.provider.admitSender(l.socket)
	}
	if err != nil {
		return err
	}
	if len(fds) != helloDescriptors {
		return violation("its hello has %d descriptors, not %d", len(fds), helloDescriptors)
	}
	l.version = max(h.oldest, spoken.oldest)
	if l.peer, err = adoptRegion(fds[0], l.seals()); err != nil {
		return err
	}
	l.peerCQ.state, l.peerControl.state = &l.peer.cqBell, &l.peer.controlBell
	if l.committed() {
		return l.forbidHoles(&l.peer, fds[0])
	}
	return nil
}
