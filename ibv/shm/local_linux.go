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

// localAddrs answers as isLocal does for the thread that opened it, on any thread.
type localAddrs struct {
	namespace namespace
	table     *routes.Table
}

func (a *localAddrs) open(ns namespace) (err error) {
	a.namespace = ns
	a.table, err = routes.Open()
	return socketShortage(err)
}

func (a *localAddrs) contains(addr netip.Addr, zone uint32) bool {
	local, known := a.table.IsLocal(addr, zone)
	if !known && currentNamespace() == a.namespace {
		local, _ = isLocal(addr, zone)
	}
	return local
}

func (a *localAddrs) close() { a.table.Close() }
