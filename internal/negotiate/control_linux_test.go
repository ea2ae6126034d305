package negotiate

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestControlThatRefusesKeepsEveryTransportFromTheServer(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		var contacts atomic.Int32
		ln, err := spawn().Listen("tcp", anyLoopbackPort, ListenConfig{Admit: func(netip.AddrPort) bool {
			contacts.Add(1)
			return true
		}})
		closing(t, ln, err)
		p, verdict, seen := spawn(), error(syscall.EPERM), []string{}
		plain, withContext := patient, patient
		plain.Net.Control = func(network, address string, _ syscall.RawConn) error {
			seen = append(seen, network+" "+address)
			return verdict
		}
		withContext.Net.ControlContext = func(_ context.Context, network, address string, raw syscall.RawConn) error {
			return plain.Net.Control(network, address, raw)
		}
		for _, cfg := range []DialConfig{plain, withContext} {
			_, err = p.Dial("tcp", ln.Addr().String(), cfg)
			require.EqualError(t, err, fmt.Sprintf("dial tcp %v: %v", ln.Addr(), verdict))
		}
		require.Zero(t, contacts.Load())

		verdict, seen = nil, nil
		conn, err := p.Dial("tcp", ln.Addr().String(), plain)
		requireTransport(t, transport, closing(t, conn, err))
		requireExactStreams(t, conn, accept(t, ln))
		assert.Equal(t, []string{"tcp4 " + ln.Addr().String()}, seen)
	})
}

func TestControlSeesTheAddressesThatNetShowsIt(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	for _, address := range []string{"[::]:1", ":1", "0.0.0.0:1", "node.test.:1", "[::ffff:127.0.0.1%lo]:1"} {
		var seen []string
		d := net.Dialer{FallbackDelay: -1, Resolver: resolverOf("127.0.0.5", "127.0.0.6")}
		d.Control = func(network, address string, _ syscall.RawConn) error {
			seen = append(seen, network+" "+address)
			return syscall.EPERM
		}
		_, _ = d.Dial("tcp", address)
		want := seen
		require.NotEmpty(t, want)
		seen = nil
		_, _ = p.Dial("tcp", address, DialConfig{Net: d})
		assert.Equal(t, want, seen)

		seen = nil
		_, _ = p.Dial("shm", address, DialConfig{Net: d})
		assert.Empty(t, seen, "there is no socket")
	}
}

func signWithMD5(fd int) error {
	key := unix.TCPMD5Sig{Flags: unix.TCP_MD5SIG_FLAG_PREFIX, Prefixlen: 8, Keylen: 1}
	key.Addr.Family = unix.AF_INET
	key.Addr.Data[2] = 127 // after the port
	return unix.SetsockoptTCPMD5Sig(fd, unix.IPPROTO_TCP, unix.TCP_MD5SIG_EXT, &key)
}

// No timer is left that could end a stalled negotiation, so a delay is a hang.
func TestOptionsThatSteerOrStallStayOnTCP(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	type control = func(string, string, syscall.RawConn) error
	common := map[string]control{
		"SO_MARK":          setOption(unix.SOL_SOCKET, unix.SO_MARK, 7),
		"SO_BINDTODEVICE":  onSocket(func(fd int) error { return unix.BindToDevice(fd, "lo") }),
		"IP_TRANSPARENT":   setOption(unix.IPPROTO_IP, unix.IP_TRANSPARENT, 1),
		"TCP_DEFER_ACCEPT": setOption(unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 600),
		"IP_TTL":           setOption(unix.IPPROTO_IP, unix.IP_TTL, 33),
		"TCP_CORK":         setOption(unix.IPPROTO_TCP, unix.TCP_CORK, 1),
		"SO_RCVLOWAT":      setOption(unix.SOL_SOCKET, unix.SO_RCVLOWAT, 100),
	}
	run := func(name string, dialer, listener control) {
		t.Run(name, func(t *testing.T) {
			p := newProcess(t, HostConfig{SHM: newSHM(t), RDMA: newAdapter(t)}).untimed()
			var lc ListenConfig
			cfg := DialConfig{NegotiationTimeout: 60 * patience}
			cfg.Net.Control, lc.Net.Control = dialer, listener
			if dialer != nil && listener != nil {
				lc.Net.SetMultipathTCP(false) // which cannot be signed
			}
			ln := p.listen(lc)
			client, err := background(t, func() (net.Conn, error) { return p.Dial("tcp", ln.Addr().String(), cfg) })()
			requireTransport(t, TCP, closing(t, client, err))
			sayAndCloseWrite(t, client, "request")
			server := accept(t, ln)
			requireStream(t, server, "request")
			for conn, set := range map[net.Conn]control{client: dialer, server: listener} {
				if set != nil {
					requireReason(t, conn, ReasonRestricted)
					assert.ErrorContains(t, FallbackOf(conn), name)
				}
			}
		})
	}
	for name, set := range common {
		run(name, set, nil)
		run(name, nil, set)
	}
	run("TCP_FASTOPEN_CONNECT", setOption(unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1), nil)
	run("TCP_QUICKACK", setOption(unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0), nil)
	run("bound", onSocket(func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 9}}) }), nil)
	run("TCP_MD5SIG", onSocket(signWithMD5), onSocket(signWithMD5))
}

func TestHopLimitKeepsADialOnTCP(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	p, cfg := newProcess(t, HostConfig{SHM: newSHM(t)}), patient
	ln, err := p.Listen("tcp", "[::1]:0", ListenConfig{})
	requireTransport(t, SHM, p.dial(closing(t, ln, err), cfg))
	cfg.Net.Control = setOption(unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, 33)
	client := p.dial(ln, cfg)
	requireReason(t, client, ReasonRestricted)
	assert.ErrorContains(t, FallbackOf(client), "IPV6_UNICAST_HOPS")
}

func hasOption(level, option int) bool {
	fd, _ := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	defer unix.Close(fd)
	_, err := unix.GetsockoptInt(fd, level, option)
	return err == nil
}

func TestHarmlessOptionsStillSwitch(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	for _, o := range [][3]int{
		{unix.SOL_SOCKET, unix.SO_RCVBUF, 1 << 16}, {unix.SOL_SOCKET, unix.SO_REUSEADDR, 0}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
		{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1}, {unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 60000}, {unix.IPPROTO_IP, unix.IP_TOS, 0x10},
		{unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE, 32767<<16 | 1024},
	} {
		var lc ListenConfig
		cfg := patient
		if o[1] == unix.IP_LOCAL_PORT_RANGE && !hasOption(o[0], o[1]) {
			continue // before Linux 6.3
		}
		lc.Net.SetMultipathTCP(false) // which takes fewer options
		cfg.Net.Control, lc.Net.Control = setOption(o[0], o[1], o[2]), setOption(o[0], o[1], o[2])
		requireTransport(t, SHM, p.dial(p.listen(lc), cfg))
	}
}

func TestListenerThatControlKeepsToIPv6TakesNoOfferForIPv4(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	var lc ListenConfig
	lc.Net.Control = setOption(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	ours, err := p.Listen("tcp", ":7000", lc)
	closing(t, ours, err)
	plain, err := net.Listen("tcp4", "127.0.0.1:7000")
	closing(t, plain, err)
	requireReason(t, p.dial(plain, DialConfig{}), ReasonRefused)
}
