//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// The kernel takes an RDMA command only from a thread that has the very
// credentials, compared by address, under which the file was opened. Setuid and
// its kin give each thread a copy of its own, so that from then on commands fail
// at random, even on files opened later.
var errCredentials = errors.New("the kernel refuses RDMA to a process that changes its user or groups after it starts: start it as the user that it runs as")

var startingIDs = currentIDs()

func currentIDs() []int {
	realUser, user, savedUser := unix.Getresuid()
	realGroup, group, savedGroup := unix.Getresgid()
	groups, _ := unix.Getgroups() // It fails only while they change.
	return append(groups, realUser, user, savedUser, realGroup, group, savedGroup)
}

// changedIDs misses a change that was undone, which only a refused command shows.
func changedIDs() bool { return !slices.Equal(startingIDs, currentIDs()) }
