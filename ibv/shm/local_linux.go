package shm

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// isLocal says whether addr belongs to the calling thread's network namespace.
// zone is the interface of a link-local address.
func isLocal(addr netip.Addr, zone uint32) (bool, error) {
	local, err := routes.IsLocal(addr, zone)
	return local, socketShortage(err)
}

// socketShortage names the limit if err is the lack of a descriptor, and drops
// any other error.
func socketShortage(err error) error {
	if errno, _ := errors.AsType[unix.Errno](err); outOfDescriptors(errno) {
		return systemError("socket", errno)
	}
	return nil
}

// isLocal answers for the listener's network namespace, on any thread.
func (ln *listener) isLocal(addr netip.Addr, zone uint32) bool {
	local, known := ln.routes.IsLocal(addr, zone)
	if !known && currentNamespace() == ln.place.namespace {
		local, _ = isLocal(addr, zone)
	}
	return local
}
