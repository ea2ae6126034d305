package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const defaultOverflowUser = 65534

// peerCredUnreliable says, of a socket with no peer, whether SO_PEERCRED answers
// with the caller's own credentials, as on older gVisor. Tests replace it.
var peerCredUnreliable = func(fd int) bool {
	nobody, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && nobody.Pid != 0
}

// enablePassCred has the kernel add the sender's credentials to later messages.
// If it fails, admitSender refuses.
func enablePassCred(fd int) { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1) }

// admit checks who is at the other end, unless that is left to admitSender. A
// refusal matches EACCES.
func (p *Provider) admit(s *socket) error {
	if s.passCred {
		return nil
	}
	peer, err := s.peerCredentials()
	if err != nil {
		return err
	}
	return p.admitUser(s, peer)
}

// admitSender checks who sent the hello, where admit could not tell.
func (p *Provider) admitSender(s *socket) error {
	switch {
	case !s.passCred:
		return nil
	case s.sender == nil || s.sender.Pid == 0 && s.sender.Uid == defaultOverflowUser: // sent before it was asked for
		return fmt.Errorf("%w (the shm peer's user is unknown: %w)", unix.ECONNREFUSED, unix.EACCES)
	}
	return p.admitUser(s, s.sender)
}

func (p *Provider) admitUser(s *socket, peer *unix.Ucred) error {
	if s.venue.IsValid() {
		return admitAtVenue(s, peer)
	}
	uid := int(peer.Uid)
	if s.sameUser = uid == unix.Geteuid(); !s.sameUser && !slices.Contains(p.users, uid) {
		return fmt.Errorf("%w (the shm peer runs as user %d, who is not allowed: %w)", unix.ECONNREFUSED, uid, unix.EACCES)
	}
	unknown, err := mayBeUnmappedUser(peer.Uid)
	if unknown {
		return fmt.Errorf("%w (the shm peer appears as user %d, as does anyone whom this user namespace does not map: %w)",
			unix.ECONNREFUSED, peer.Uid, unix.EACCES)
	}
	s.process.PID, s.process.UID = int(peer.Pid), uid
	return err
}

// mayBeUnmappedUser says whether uid is what the kernel shows for users that this
// user namespace does not map, and there may be some.
func mayBeUnmappedUser(uid uint32) (bool, error) {
	overflow, err := readProc("sys/kernel/overflowuid")
	if err != nil || uint64(uid) != append(numbers(overflow), defaultOverflowUser)[0] {
		return false, err
	}
	uidMap, err := readProc("self/uid_map")
	if err != nil {
		return false, err
	}
	var mapped uint64
	for extent := range slices.Chunk(numbers(uidMap), 3) {
		mapped += extent[len(extent)-1]
	}
	return mapped < math.MaxUint32 && !lacksUserNamespaces(), nil
}

// lacksUserNamespaces says that the kernel was built without them.
func lacksUserNamespaces() bool {
	_, noProc := os.Stat("/proc/self/status")
	_, noMap := os.Stat("/proc/self/uid_map")
	return noProc == nil && errors.Is(noMap, fs.ErrNotExist)
}
