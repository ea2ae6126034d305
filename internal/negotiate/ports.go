package negotiate

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// An addressCache holds the host's addresses on the fabric, by the device and port allowed.
type addressCache struct {
	mu    sync.Mutex
	read  time.Time
	table map[ibv.Path][]ibv.PortAddr
}

// fabricAddrs may be as old as reprobeInterval.
func (h *Host) fabricAddrs(path ibv.Path) []ibv.PortAddr {
	c := &h.addrs
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.read) > reprobeInterval {
		c.read, c.table = time.Now(), map[ibv.Path][]ibv.PortAddr{}
	}
	addrs, known := c.table[path]
	if fast, err := h.stack(RDMA); !known && err == nil {
		addrs = fast.LocalAddrs(path)
		c.table[path] = addrs
	}
	return addrs
}

// onePerPort returns an address of each family for each port, and own for its
// port. It returns at most maxAddrs.
func onePerPort(all []ibv.PortAddr, own netip.Addr) (addrs []netip.Addr) {
	type port struct {
		device string
		number int
		ipv4   bool
	}
	places := map[port]int{}
	for _, a := range all {
		key := port{a.Device, a.Port, a.Addr.Is4()}
		if place, seen := places[key]; !seen {
			places[key], addrs = len(addrs), append(addrs, a.Addr)
		} else if a.Addr == own {
			addrs[place] = own
		}
	}
	// The limit falls on the other family first.
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int {
		return cmp.Compare(a.BitLen()^own.BitLen(), b.BitLen()^own.BitLen())
	})
	return addrs[:min(len(addrs), maxAddrs)]
}
