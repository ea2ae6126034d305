package negotiate

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

func TestSignsOfIPsec(t *testing.T) {
	ethernet, lowered := routes.Route{MTU: 1500, LinkMTU: 1500}, routes.Route{MTU: 1400, LinkMTU: 1500}
	for name, c := range map[string]struct {
		sizes packetSizes
		route routes.Route
		want  bool
	}{
		"plain":                         {packetSizes{1500, 1488}, ethernet, false},
		"plain without timestamps":      {packetSizes{1500, 1500}, ethernet, false},
		"plain with a clamped MSS":      {packetSizes{1500, 1200}, ethernet, false},
		"plain on a lowered route":      {packetSizes{1400, 1388}, lowered, false},
		"plain without netlink":         {packetSizes{1500, 1488}, routes.Route{}, false},
		"loopback":                      {packetSizes{65535, 65523}, routes.Route{MTU: 65536, LinkMTU: 65536}, false},
		"ESP":                           {packetSizes{1466, 1488}, ethernet, true},
		"ESP with a clamped MSS":        {packetSizes{1466, 1200}, ethernet, true},
		"ESP without netlink":           {packetSizes{1466, 1488}, routes.Route{}, true},
		"tunnel under a lowered route":  {packetSizes{1400, 1488}, lowered, true},
		"the same with a clamped MSS":   {packetSizes{1400, 1200}, lowered, true},
		"tunnel over a link with jumbo": {packetSizes{1500, 8988}, ethernet, true},
		"xfrm interface":                {packetSizes{1500, 1488}, routes.Route{MTU: 1500, LinkMTU: 1500, LinkKind: "xfrm"}, true},
	} {
		assert.Equal(t, c.want, c.sizes.showIPsec(c.route), name)
	}
}

func TestEitherEndDeclinesRDMAUnderIPsec(t *testing.T) {
	for _, protected := range []string{"client", "server", "client server"} {
		t.Run(protected, func(t *testing.T) {
			adapter := newAdapter(t)
			spawn := func(name string) process {
				p := newProcess(t, HostConfig{SHM: newSHM(t), RDMA: adapter}).untimed()
				p.underIPsec = func(*routes.Table, *net.TCPConn) bool { return strings.Contains(protected, name) }
				return p
			}
			p, ln, cfg := spawn("client"), spawn("server").listen(ListenConfig{}), patient
			requireKind(t, SHM, p.dial(ln, cfg), accept(t, ln))

			cfg.Transports = []Kind{RDMA, TCP}
			client, server := p.dial(ln, cfg), accept(t, ln)
			for _, conn := range []net.Conn{client, server} {
				require.IsType(t, (*net.TCPConn)(nil), conn)
				requireReason(t, conn, ReasonIPsec)
			}
			requireExactStreams(t, client, server)

			cfg.Transports = []Kind{RDMA}
			_, err := Dial(p.ctx, "tcp", ln.Addr().String(), cfg)
			require.ErrorIs(t, err, errIPsec)
		})
	}
}

// Two hosts, whose TCP crosses a real link and whose adapters are simulated.
type twoHosts struct {
	t                  *testing.T
	near, far          *namespace
	client, server     process
	clientIP, serverIP netip.Addr
	dial               DialConfig
	listen             ListenConfig
}

func onEachFamily(t *testing.T, name string, body func(t *testing.T, h *twoHosts)) {
	for family, prefix := range map[string]string{"IPv4": "198.51.100.%d/24", "IPv6": "2001:db8::%d/64"} {
		t.Run(name+" "+family, func(t *testing.T) {
			h := &twoHosts{t: t, near: newNamespace(t), far: newNamespace(t), dial: patient}
			h.near.join(h.far, "wire")
			fabric := newFabric(t)
			equip := func(n *namespace, number int) (netip.Addr, process) {
				own := netip.MustParsePrefix(fmt.Sprintf(prefix, number))
				n.ip("addr add " + own.String() + " dev wire" + map[bool]string{true: " nodad"}[own.Addr().Is6()])
				return own.Addr(), newProcess(t, HostConfig{RDMA: fabric.Host(own.Addr())})
			}
			h.clientIP, h.client = equip(h.near, 1)
			h.serverIP, h.server = equip(h.far, 2)
			h.listen.Net.SetMultipathTCP(false) // which takes no policy of its own
			body(t, h)
		})
	}
}

func (h *twoHosts) connect(port uint16) (client, server net.Conn) {
	ln := h.far.listen(h.server, fmt.Sprint(":", port), h.listen)
	client = h.near.dial(h.client, netip.AddrPortFrom(h.serverIP, port).String(), h.dial)
	server = accept(h.t, ln)
	return client, server
}

func (h *twoHosts) requireRDMA(port uint16) {
	client, server := h.connect(port)
	requireKind(h.t, RDMA, client, server)
}

func (h *twoHosts) requireDeclined(port uint16) {
	client, server := h.connect(port)
	requireReason(h.t, client, ReasonIPsec)
	requireReason(h.t, server, ReasonIPsec)
	requireExactStreams(h.t, client, server)
}

// setRoutes gives each host a route to the other, with these words of ip-route(8).
func (h *twoHosts) setRoutes(words string) {
	h.near.ip("route add " + h.serverIP.String() + " dev wire " + words)
	h.far.ip("route add " + h.clientIP.String() + " dev wire " + words)
}

func TestOddRoutesAreNotTakenForIPsec(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	for name, prepare := range map[string]func(*twoHosts){
		"ordinary":      func(*twoHosts) {},
		"lowered route": func(h *twoHosts) { h.setRoutes("mtu 1400") },
		"clamped MSS":   func(h *twoHosts) { h.setRoutes("advmss 1200") },
		"TCP_MAXSEG":    func(h *twoHosts) { h.dial.Net.Control = setOption(unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1000) },
		"multipath TCP": func(h *twoHosts) { h.listen.Net.SetMultipathTCP(true) },
		"unequal links": func(h *twoHosts) { h.near.ip("link set wire mtu 9000") },
		"lowered for IPv6": func(h *twoHosts) {
			require.NoError(h.t, h.near.do(func() error {
				return os.WriteFile("/proc/sys/net/ipv6/conf/wire/mtu", []byte("1400"), 0)
			}))
		},
		"a route for the port": func(h *twoHosts) {
			family := map[bool]string{true: "-4", false: "-6"}[h.serverIP.Is4()]
			h.near.ip(family+" rule add ipproto tcp dport 7000 table 9", "route add "+h.serverIP.String()+" dev wire mtu 1400 table 9")
		},
	} {
		onEachFamily(t, name, func(t *testing.T, h *twoHosts) {
			prepare(h)
			h.requireRDMA(7000)
		})
	}
}

// This is the part of the detection that a kernel without ESP can show.
func TestRoutesAreReadInEachEndsNamespace(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	onEachFamily(t, "in doubt", func(t *testing.T, h *twoHosts) {
		h.far.ip("route add " + h.clientIP.String() + " dev wire mtu 1400 advmss 1200")
		h.requireDeclined(7000)
		h.far.ip("route del " + h.clientIP.String())
		h.requireRDMA(7001)
		h.near.ip("route add " + h.serverIP.String() + " dev wire mtu 1400 advmss 1200")
		h.requireDeclined(7002)
	})
}

// A VRF ties every socket of a process to a link, with no Control.
func TestRouteIsThatOfTheSocketsLink(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	onEachFamily(t, "beside a jumbo link", func(t *testing.T, h *twoHosts) {
		if h.serverIP.Is6() {
			return // its lookup keeps only to a real VRF, which the kernel may lack
		}
		h.near.join(h.far, "jumbo")
		h.near.ip("link set jumbo mtu 9000", "route add "+h.serverIP.String()+" dev jumbo metric 1")
		h.far.listen(h.server, ":7000", h.listen)
		h.dial.Net.Control = onSocket(func(fd int) error { return unix.BindToDevice(fd, "wire") })
		conn := h.near.dial(h.client, netip.AddrPortFrom(h.serverIP, 7000).String(), h.dial)
		require.NoError(t, h.near.do(func() error {
			table, err := routes.Open()
			defer table.Close()
			assert.False(t, underIPsec(table, conn.(*net.TCPConn)))
			return err
		}))
	})
}

// addStates gives both hosts the keys of both directions.
func (h *twoHosts) addStates(mode string) {
	for _, n := range []*namespace{h.near, h.far} {
		for i, ends := range [][2]netip.Addr{{h.clientIP, h.serverIP}, {h.serverIP, h.clientIP}} {
			n.ip(fmt.Sprintf("xfrm state add src %v dst %v proto esp spi %d mode %s enc cbc(aes) 0x%s auth hmac(sha256) 0x%s",
				ends[0], ends[1], 1000+i, mode, strings.Repeat("1", 32), strings.Repeat("2", 64)))
		}
	}
}

// protect adds the policies of one direction.
func protect(sender, receiver *namespace, from, to netip.Addr, mode, selector string) {
	for n, dir := range map[*namespace]string{sender: "out", receiver: "in"} {
		n.ip(fmt.Sprintf("xfrm policy add src %v dst %v %s dir %s tmpl src %v dst %v proto esp mode %s", from, to, selector, dir, from, to, mode))
	}
}

// socketPolicy is a Control that requires ESP in transport mode for what the socket sends.
func socketPolicy(ipv6 bool) func(string, string, syscall.RawConn) error {
	// struct xfrm_userpolicy_info and one struct xfrm_user_tmpl, on a 64-bit host.
	const info, family, limits, direction, templateProto, templateFamily, algorithms = 168, 40, 56, 160, 20, 24, 52
	policy := make([]byte, info+64)
	level, option, af := unix.IPPROTO_IP, unix.IP_XFRM_POLICY, uint16(unix.AF_INET)
	if ipv6 {
		level, option, af = unix.IPPROTO_IPV6, unix.IPV6_XFRM_POLICY, unix.AF_INET6
	}
	binary.NativeEndian.PutUint16(policy[family:], af)
	copy(policy[limits:], strings.Repeat("\xff", 32))
	policy[direction], policy[info+templateProto] = 1, unix.IPPROTO_ESP
	binary.NativeEndian.PutUint16(policy[info+templateFamily:], af)
	copy(policy[info+algorithms:], strings.Repeat("\xff", 12))
	return onSocket(func(fd int) error { return unix.SetsockoptString(fd, level, option, string(policy)) })
}

func TestIPsecKeepsConnectionsOffRDMA(t *testing.T) {
	if os.Getenv("RNET_TEST_RDMA") == "" {
		t.Skip("RNET_TEST_RDMA is not set, so the kernel may have no ESP")
	}
	if !inSandbox(t) {
		return
	}
	both := func(h *twoHosts, mode string) {
		h.addStates(mode)
		protect(h.near, h.far, h.clientIP, h.serverIP, mode, "proto tcp dport 7000")
		protect(h.far, h.near, h.serverIP, h.clientIP, mode, "proto tcp sport 7000")
	}
	for _, mode := range []string{"transport", "tunnel"} {
		for name, prepare := range map[string]func(*twoHosts){
			"":                func(h *twoHosts) { both(h, mode) },
			", lowered route": func(h *twoHosts) { both(h, mode); h.setRoutes("mtu 1400") },
			", clamped MSS":   func(h *twoHosts) { both(h, mode); h.setRoutes("advmss 1200") },
			", requests only": func(h *twoHosts) {
				h.addStates(mode)
				protect(h.near, h.far, h.clientIP, h.serverIP, mode, "proto tcp dport 7000")
			},
			", responses only": func(h *twoHosts) {
				h.addStates(mode)
				protect(h.far, h.near, h.serverIP, h.clientIP, mode, "proto tcp sport 7000")
			},
		} {
			onEachFamily(t, mode+name, func(t *testing.T, h *twoHosts) {
				prepare(h)
				h.requireDeclined(7000)
				h.requireRDMA(7001)
			})
		}
	}
	onEachFamily(t, "one socket", func(t *testing.T, h *twoHosts) {
		if runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64" {
			t.Skip("the policy is laid out for 64 bits")
		}
		h.addStates("transport")
		h.requireRDMA(7001)
		// The receiver drops protected packets that no policy of its own expects.
		h.far.ip(fmt.Sprintf("xfrm policy add src %v dst %v proto tcp dport 7000 dir in tmpl proto esp mode transport", h.clientIP, h.serverIP))
		h.dial.Net.Control = socketPolicy(h.clientIP.Is6())
		h.requireDeclined(7000)
	})
}
