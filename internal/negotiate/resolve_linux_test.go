package negotiate

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"
)

// resolverOf answers every name with addrs, and sends nothing anywhere.
func resolverOf(addrs ...string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go func() {
			defer func() { _ = server.Close() }()
			_ = answerQuery(server, addrs)
		}()
		return client, nil
	}}
}

func answerQuery(conn net.Conn, addrs []string) error {
	var size uint16
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return err
	}
	packet := make([]byte, size)
	if _, err := io.ReadFull(conn, packet); err != nil {
		return err
	}
	var msg dnsmessage.Message
	if err := msg.Unpack(packet); err != nil {
		return err
	}
	msg.Response, msg.Authoritative = true, true
	question := msg.Questions[0]
	for _, text := range addrs {
		answer := dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}}
		switch addr := netip.MustParseAddr(text); {
		case addr.Is4() && question.Type == dnsmessage.TypeA:
			answer.Body = &dnsmessage.AResource{A: addr.As4()}
		case addr.Is6() && question.Type == dnsmessage.TypeAAAA:
			answer.Body = &dnsmessage.AAAAResource{AAAA: addr.As16()}
		default:
			continue
		}
		msg.Answers = append(msg.Answers, answer)
	}
	packet, err := msg.Pack()
	if err != nil {
		return err
	}
	return send(conn, append(binary.BigEndian.AppendUint16(nil, uint16(len(packet))), packet...)...)
}

func TestCandidates(t *testing.T) {
	t.Run("as usual", testCandidates)
	t.Run("with Multipath TCP", func(t *testing.T) {
		t.Setenv("GODEBUG", "multipathtcp=1")
		testCandidates(t)
	})
	t.Run("where sockets are forbidden", func(t *testing.T) {
		forbidSockets(t)
		testCandidates(t)
	})
}

// forbidSockets does to this goroutine what systemd's RestrictAddressFamilies does to a service.
func forbidSockets(t *testing.T) {
	runtime.LockOSThread() // for good, so that the thread ends with the goroutine
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the number of the call
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_SOCKET, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	require.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program)))
	require.Zero(t, errno)
}

func testCandidates(t *testing.T) {
	resolver := resolverOf("127.0.0.5", "127.0.1.5", "::1")
	list := func(networkName, address string, cfg DialConfig) (addrs []string) {
		nw, _ := parseNetwork(networkName)
		cfg.Net.Resolver = resolver
		found, err := (&dialer{DialConfig: cfg, network: nw}).plan(t.Context(), address)
		require.NoError(t, err)
		for _, addr := range found {
			addrs = append(addrs, addr.String())
		}
		return addrs
	}
	assert.ElementsMatch(t, []string{"127.0.0.5:80", "127.0.1.5:80"}, list("rdma4", "node.test.:http", DialConfig{}))
	assert.Equal(t, []string{"[::]:1", "0.0.0.0:1"}, list("shm", "[::]:1", DialConfig{}))
	assert.Equal(t, []string{":1"}, list("shm", ":1", DialConfig{}))
	assert.Equal(t, []string{"[::1]:1"}, list("rdma6", "node.test.:1", DialConfig{}))
	assert.Equal(t, []string{"[fe80::1%ib0]:1"}, list("rdma", "[fe80::1%ib0]:1", DialConfig{}))
	assert.Equal(t, []string{"[::1]:1"}, list("tcp", "node.test.:1", DialConfig{Net: net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv6loopback}}}))
	for subnet, first := range map[string]string{"127.0.0.0/24": "127.0.0.5:1", "127.0.1.0/24": "127.0.1.5:1", "::/64": "[::1]:1"} {
		addrs := list("tcp", "node.test.:1", DialConfig{PreferSubnet: netip.MustParsePrefix(subnet)})
		assert.Len(t, addrs, 3)
		assert.Equal(t, first, addrs[0])
	}
}

func TestNameWithSeveralAddresses(t *testing.T) {
	stall := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	refuse := func(context.Context) error { return syscall.ECONNREFUSED }
	for name, c := range map[string]struct {
		first string
		fail  func(context.Context) error
	}{
		"next address":               {"127.0.0.5/32", refuse},
		"other family after failure": {"::1/128", refuse},
		"other family after delay":   {"::1/128", stall},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProcess(t, HostConfig{RDMA: newAdapter(t)})
			ln, cfg := p.listen(ListenConfig{}), patient
			cfg.PreferSubnet = netip.MustParsePrefix(c.first)
			cfg.Net.Resolver = resolverOf("127.0.0.5", serverHost, "::1")
			cfg.Net.FallbackDelay = brief
			cfg.Net.ControlContext = func(ctx context.Context, family, address string, _ syscall.RawConn) error {
				switch {
				case address == ln.Addr().String():
					return nil
				case family == "tcp6":
					return c.fail(ctx)
				}
				return refuse(ctx)
			}
			conn, err := p.Dial("tcp", fmt.Sprint("node.test.:", addrPortOf(ln.Addr()).Port()), cfg)
			requireTransport(t, RDMA, closing(t, conn, err))
			requireExactStreams(t, conn, accept(t, ln))
			requireNothingQueued(t, ln)
		})
	}
}
