package settings

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// An Adapter names an RDMA device, and one of its ports unless Port is zero.
type Adapter struct {
	Name string
	Port int
}

// ParseAdapter reads mlx5_0, or with a port mlx5_0:1 as UCX and NCCL write it, or
// mlx5_0/1 as the rdma command does.
func ParseAdapter(s string) (Adapter, error) {
	name, number, hasPort := strings.Cut(strings.Replace(Trim(s), "/", ":", 1), ":")
	if name = strings.TrimSpace(name); name == "" || strings.ContainsAny(name+strings.TrimSpace(number), ",; \t=^") {
		return Adapter{}, fmt.Errorf("%q is not one adapter, such as mlx5_0 or mlx5_0:1", s)
	}
	port, err := strconv.ParseUint(strings.TrimSpace(number), 10, 8)
	if hasPort && (err != nil || port == 0) {
		return Adapter{}, fmt.Errorf("%q has a port that is not from 1 to 255", s)
	}
	return Adapter{name, int(port)}, nil
}

// A Mapping takes each address of From to the one at the same place in To.
type Mapping struct{ From, To netip.Prefix }

func (m Mapping) String() string { return m.From.String() + "=" + m.To.String() }

// A FabricMap gives hosts' addresses on the fabric. The narrowest mapping comes first.
type FabricMap []Mapping

// ParseFabricMap reads a list of HOSTS=FABRIC, where both are addresses or subnets of one size.
func ParseFabricMap(s string) (FabricMap, error) {
	sides := strings.Split(s, "=")
	for i := range sides {
		sides[i] = strings.TrimSpace(sides[i])
	}
	mappings, err := Words(parseMapping)(strings.Join(sides, "="))
	for i, m := range mappings {
		if slices.ContainsFunc(mappings[:i], func(earlier Mapping) bool { return earlier.From == m.From && earlier.To != m.To }) {
			return nil, fmt.Errorf("%v is mapped twice", m.From)
		}
	}
	slices.SortStableFunc(mappings, func(a, b Mapping) int { return hostBits(a.From) - hostBits(b.From) })
	return mappings, err
}

func parseMapping(s string) (m Mapping, err error) {
	from, to, _ := strings.Cut(s, "=")
	if m.From, m.To = parseSubnet(from), parseSubnet(to); !m.From.IsValid() || !m.To.IsValid() {
		return m, fmt.Errorf("%q is not two addresses or subnets with = between them, such as 10.0.0.0/24=192.168.5.0/24", s)
	}
	if hostBits(m.From) != hostBits(m.To) {
		return m, fmt.Errorf("%q maps between subnets of different sizes", s)
	}
	return m, nil
}

func parseSubnet(s string) netip.Prefix {
	if addr, err := netip.ParseAddr(s); err == nil && addr.Zone() == "" {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
	}
	subnet, _ := netip.ParsePrefix(s)
	return subnet.Masked()
}

func hostBits(p netip.Prefix) int { return p.Addr().BitLen() - p.Bits() }

// Addr returns the zero Addr for a host that no mapping covers.
func (f FabricMap) Addr(host netip.Addr) netip.Addr {
	host = host.Unmap().WithZone("")
	for _, m := range f {
		if !m.From.Contains(host) {
			continue
		}
		own, subnet, mapped := host.As16(), m.From.Addr().As16(), m.To.Addr().As16()
		for i := range mapped {
			mapped[i] |= own[i] ^ subnet[i]
		}
		return netip.AddrFrom16(mapped).Unmap()
	}
	return netip.Addr{}
}
