package negotiate

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// addrsLifetime is how long it takes to learn of a port that has come up.
const addrsLifetime = time.Second

// An addressCache holds the host's addresses on the fabric, by the device and port allowed.
type addressCache struct {
	mu    sync.Mutex
	table map[ibv.Path]portAddrs
}

type portAddrs struct {
	read time.Time
	// lost are the last addresses of ports that were active once, and may come back.
	active, lost []ibv.PortAddr
}

// fabricAddrs may be as old as addrsLifetime.
func (h *Host) fabricAddrs(path ibv.Path) portAddrs {
	c := &h.addrs
	c.mu.Lock()
	defer c.mu.Unlock()
	addrs := c.table[path]
	if fast, err := h.stack(RDMA); err == nil && time.Since(addrs.read) >= addrsLifetime {
		active := fast.LocalAddrs(path)
		lost := slices.DeleteFunc(slices.Concat(addrs.active, addrs.lost), func(old ibv.PortAddr) bool {
			return slices.ContainsFunc(active, func(a ibv.PortAddr) bool { return a.Addr == old.Addr || a.Device == old.Device && a.Port == old.Port })
		})
		addrs = portAddrs{time.Now(), active, lost[:min(len(lost), maxAddrs)]}
		c.table = withRoom(c.table)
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
