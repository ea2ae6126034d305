package shm

import (
	"net/netip"

	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// isLocal says whether addr belongs to the calling thread's network namespace.
// zone is the interface of a link-local address.
func isLocal(addr netip.Addr, zone uint32) (bool, error) {
	local, err := routes.IsLocal(addr, zone)
	return local, limit.ExplainDescriptors(err)
}

// isLocal answers for the listener's network namespace, on any thread.
func (ln *listener) isLocal(addr netip.Addr, zone uint32) bool {
	local, known := ln.routes.IsLocal(addr, zone)
	if !known && currentNamespace() == ln.place.namespace {
		local, _ = isLocal(addr, zone)
	}
	return local
}
