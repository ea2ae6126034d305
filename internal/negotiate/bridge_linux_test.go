package negotiate

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	serverAddr, clientAddr = "198.51.100.2", "198.51.100.3"
	serverPort             = serverAddr + ":7000"
)

// A bridge is a namespace that connects containers, as a host does.
type bridge struct {
	*namespace
	dir   string
	links int
}

// A container is a process with a network namespace of its own, and the shared folder. No
// wait of its ends by itself, so a test hangs where a connection would have been delayed.
type container struct {
	*namespace
	process process
	dir     string
}

func newBridge(t *testing.T, dir string) *bridge {
	b := &bridge{namespace: newNamespace(t), dir: dir}
	b.ip("link add br0 type bridge", "addr add 198.51.100.1/24 dev br0", "link set br0 up")
	require.NoError(t, b.do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0) }))
	return b
}

func (b *bridge) plug(n *namespace) (link string) {
	b.links++
	link = fmt.Sprint("eth", b.links)
	b.join(n, link)
	return link
}

func (b *bridge) newContainer() (c container, link string) {
	p := newProcess(b.t, HostConfig{SHM: newSHM(b.t)})
	p.sharedGrace, p.sharedWait, p.joinGrace, p.crowdedAge, p.afarWait = time.Hour, time.Hour, time.Hour, time.Hour, time.Hour
	c = container{newNamespace(b.t), p, b.dir}
	return c, b.plug(c.namespace)
}

// attach returns a container on the bridge, with addresses in CIDR form.
func (b *bridge) attach(addrs ...string) container {
	c, link := b.newContainer()
	b.ip("link set " + link + " master br0")
	for _, addr := range addrs {
		c.addAddr(addr, link)
	}
	return c
}

func (n *namespace) addAddr(addr, link string) {
	if strings.Contains(addr, ":") {
		link += " nodad"
	}
	n.ip("addr add " + addr + " dev " + link)
}

// route returns a container that has no subnet, and reaches everything through the host.
func (b *bridge) route(addr string) container {
	c, link := b.newContainer()
	c.ip("addr add "+addr+"/32 dev "+link, "route add default via 198.51.100.1 dev "+link+" onlink")
	b.ip("route add " + addr + " dev " + link)
	return c
}

func (n *namespace) nat(hook, rule string) {
	n.t.Helper()
	var out []byte
	err := n.do(func() (err error) {
		out, err = exec.Command("nft", fmt.Sprintf("flush ruleset; table ip nat { chain only { type nat hook %s priority 0; %s; }; }", hook, rule)).CombinedOutput()
		return err
	})
	require.NoError(n.t, err, "nft: %s", out)
}

func (c container) listen(address string, cfg ListenConfig) net.Listener {
	c.t.Helper()
	cfg.ShmDir = c.dir
	return c.namespace.listen(c.process, address, cfg)
}

func (c container) tryDial(address string, cfg DialConfig) (conn net.Conn, err error) {
	cfg.ShmDir, cfg.NegotiationTimeout = c.dir, time.Hour
	return background(c.t, func() (net.Conn, error) {
		err = c.do(func() (err error) {
			conn, err = c.process.Dial("tcp", address, cfg)
			return err
		})
		return conn, err
	})()
}

func (c container) dial(address string, cfg DialConfig) net.Conn {
	c.t.Helper()
	conn, err := c.tryDial(address, cfg)
	return closing(c.t, conn, err)
}

func (n *namespace) listenPlain(address string) (ln net.Listener) {
	err := n.do(func() (err error) {
		ln, err = net.Listen("tcp", address)
		return err
	})
	return closing(n.t, ln, err)
}

func (n *namespace) dialPlain(address string, d net.Dialer) (conn net.Conn) {
	err := n.do(func() (err error) {
		conn, err = d.Dial("tcp", address)
		return err
	})
	return closing(n.t, conn, err)
}

// newPair returns two containers on one bridge.
func newPair(t *testing.T, dir string) (client, server container) {
	b := newBridge(t, dir)
	return b.attach(clientAddr+"/24", "2001:db8::3/64"), b.attach(serverAddr+"/24", "2001:db8::2/64")
}

// requirePath requires that a dial, and the Accept after it, return with their path.
func (c container) requirePath(address string, ln net.Listener) {
	c.t.Helper()
	client := c.dial(address, DialConfig{})
	server := accept(c.t, ln)
	requireTransport(c.t, SHM, client, server)
	require.Equal(c.t, address, client.RemoteAddr().String())
	require.Equal(c.t, fmt.Sprint(client.LocalAddr(), client.RemoteAddr()), fmt.Sprint(server.RemoteAddr(), server.LocalAddr()))
	requireExactStreams(c.t, client, server)
	require.NoError(c.t, client.Close())
	require.NoError(c.t, server.Close())
}

func namesIn(t *testing.T, dir, pattern string) []string {
	names, err := filepath.Glob(filepath.Join(dir, pattern))
	require.NoError(t, err)
	return names
}

func awaitNames(t *testing.T, dir, pattern string, count int) {
	t.Helper()
	require.Eventually(t, func() bool { return len(namesIn(t, dir, pattern)) == count }, patience, time.Millisecond)
}
