package negotiate

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

func TestFolderCrossesABridge(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	for listens, dials := range map[string][]string{
		":7000":              {serverPort, "[2001:db8::2]:7000"},
		serverAddr + ":7001": {serverAddr + ":7001"},
		"[2001:db8::2]:7002": {"[2001:db8::2]:7002"},
	} {
		ln := server.listen(listens, ListenConfig{})
		for _, address := range dials {
			client.requirePath(address, ln)
		}
		require.NoError(t, ln.Close())
		awaitNames(t, dir, "*", 0)
	}

	ln := server.listen(":0", ListenConfig{})
	port := addrPortOf(ln.Addr()).Port()
	server.ip("addr add 198.51.100.9/24 dev eth2")
	awaitNames(t, dir, "*@198.51.100.9:*", 1)
	client.requirePath(fmt.Sprint("198.51.100.9:", port), ln)
	server.ip("addr del 198.51.100.9/24 dev eth2")
	awaitNames(t, dir, "*@198.51.100.9:*", 0)
}

func TestFolderIsNotUsedWithinANamespace(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	server.listen("127.0.0.1:7001", ListenConfig{})
	require.Empty(t, namesIn(t, dir, "*"))
	ln, plain := server.listen(":7000", ListenConfig{}), client.listenPlain(":7000")
	for _, address := range []string{"127.0.0.1:7000", "[::1]:7000", clientAddr + ":7000"} {
		conn := client.dial(address, DialConfig{})
		require.IsType(t, new(net.TCPConn), conn)
		requireExactStreams(t, conn, accept(t, plain))
	}
	server.dir = filepath.Join(dir, "missing")
	server.requirePath(serverPort, ln)
}

func TestFolderGivesBarePaths(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	client, server := newPair(t, t.TempDir())
	only := Options{Transports: []Transport{SHM}}
	for i, ends := range [][2]Options{{only, {}}, {{}, only}, {only, only}} {
		address := fmt.Sprint(serverAddr, ":", 7000+i)
		ln := server.listen(address, ListenConfig{Options: ends[1]})
		dialed := client.dial(address, DialConfig{Options: ends[0]})
		accepted := accept(t, ln)
		require.IsType(t, new(holdingConn), dialed)
		require.IsType(t, new(holdingConn), accepted)
		require.NoError(t, send(dialed, 1, 2, 3))
		requireNext(t, accepted, 1, 2, 3)
	}
	server.listenPlain(":7009")
	_, err := client.tryDial(serverAddr+":7009", DialConfig{Options: only})
	require.ErrorIs(t, err, errRemote)
}

func TestFolderPathsOutliveLinksAndListeners(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	b := newBridge(t, t.TempDir())
	client, server := b.route(clientAddr), b.route(serverAddr)
	ln := server.listen(":7000", ListenConfig{})
	e := echo{t: t, client: client.dial(serverPort, DialConfig{}), server: accept(t, ln)}
	e.ended = background(t, func() (int64, error) { return io.Copy(struct{ io.Writer }{e.server}, struct{ io.Reader }{e.server}) })
	e.awaitCarrier(SHM)
	client.process.breakPaths(SHM)
	e.awaitCarrier(SHM)

	require.NoError(t, ln.Close())
	client.requirePath(serverPort, server.listen(":7000", ListenConfig{}))
	client.process.breakPaths(SHM)
	e.awaitCarrier(SHM)
	e.finish()
}

func TestListenerRestoresItsNames(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := filepath.Join(t.TempDir(), "late")
	client, server := newPair(t, dir)
	ln, other := server.listen(":7000", ListenConfig{}), server.listen(":7001", ListenConfig{})
	requireServed := func() {
		t.Helper()
		awaitNames(t, dir, "*@*", 4)
		client.requirePath(serverPort, ln)
		client.requirePath(serverAddr+":7001", other)
		awaitNames(t, dir, "*", 6)
	}
	require.NoError(t, os.Mkdir(dir, 0o700))
	requireServed()
	require.Eventually(t, func() bool { return negotiator(ln).folderErr() == nil }, patience, time.Millisecond)
	client.dialPlain(serverPort, net.Dialer{})
	require.NotErrorIs(t, FallbackOf(accept(t, ln)), syscall.ENOENT)

	older := client.dial(serverPort, DialConfig{})
	accepted := accept(t, ln)
	require.NoError(t, os.Remove(namesIn(t, dir, "*@"+serverPort)[0]))
	requireServed()
	require.NoError(t, os.Rename(dir, dir+".old"))
	require.NoError(t, os.Mkdir(dir, 0o700))
	requireServed()
	requireTransport(t, SHM, older, accepted)
	requireExactStreams(t, older, accepted)

	require.NoError(t, errors.Join(older.Close(), accepted.Close(), ln.Close(), other.Close()))
	awaitNames(t, dir, "*", 0)
}

func TestAdoptedListenerServesItsFolder(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	plain := server.listenPlain(":7000")
	early := client.dial(serverPort, DialConfig{})
	var ln net.Listener
	require.NoError(t, server.do(func() (err error) {
		ln, err = Adopt(plain, ListenConfig{Options: Options{Host: server.process.Host, ShmDir: dir}})
		return err
	}))
	requireExactStreams(t, early, accept(t, closing(t, ln, nil)))

	client.process.sharedWait = 0 // nobody is in Accept
	dialed := client.dial(serverPort, DialConfig{})
	accepted := accept(t, ln)
	awaitTransport(t, SHM, dialed, accepted)
	requireExactStreams(t, dialed, accepted)
	require.NoError(t, errors.Join(dialed.Close(), accepted.Close(), ln.Close()))
	awaitNames(t, dir, "*", 0)
}

func TestFolderSharesOneLinkAmongPorts(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	client, server := newPair(t, t.TempDir())
	for port := 7000; port < 7005; port++ {
		ln := server.listen(fmt.Sprint(":", port), ListenConfig{})
		requireTransport(t, SHM, client.dial(fmt.Sprint(serverAddr, ":", port), DialConfig{}), accept(t, ln))
	}
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	regions := map[string]bool{}
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "/memfd:") {
			regions[strings.Fields(line)[4]] = true
		}
	}
	require.Len(t, regions, 2, "one for each end")
}

func TestFolderServesEveryProcessOnAReusedPort(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	client, server := newPair(t, t.TempDir())
	type taken struct {
		by   int
		conn net.Conn
	}
	accepted := make(chan taken)
	for i := range 3 {
		server.process = newProcess(t, HostConfig{SHM: newSHM(t)}).unhurried()
		ln := server.listen(":7000", ListenConfig{Net: reusePort})
		go func() {
			for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
				accepted <- taken{i, conn}
			}
		}()
	}
	for seen := map[int]bool{}; len(seen) < 3; {
		dialed, a := client.dial(serverPort, DialConfig{}), <-accepted
		seen[a.by] = true
		requireTransport(t, SHM, dialed, closing(t, a.conn, nil))
		requireExactStreams(t, dialed, a.conn)
	}
}

func TestTwinsInOneFolderGetTheirOwnConnections(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	var clients [2]container
	var listeners [2]net.Listener
	for i := range clients {
		var server container
		clients[i], server = newPair(t, dir)
		listeners[i] = server.listen(":7000", ListenConfig{})
	}
	plantSocket(t, filepath.Join(dir, "rnet-"+strings.Repeat("0", 32)+"@"+serverPort)) // as of a server that is stopped
	for port := 40000; port < 40020; port++ {
		cfg := DialConfig{Net: net.Dialer{LocalAddr: &net.TCPAddr{Port: port}}}
		var dials [2]func() (net.Conn, error)
		for i, client := range clients {
			dials[i] = background(t, func() (net.Conn, error) { return client.tryDial(serverPort, cfg) })
		}
		for i, ln := range listeners {
			client, err := dials[i]()
			server := accept(t, ln)
			requireTransport(t, SHM, closing(t, client, err), server)
			sayAndCloseWrite(t, client, fmt.Sprint("twin ", i))
			requireStream(t, server, fmt.Sprint("twin ", i))
		}
	}
}

func TestSilentSignInTheFolderDelaysOneDial(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	for port, suffix := range map[int]string{7000: "", 7001: ".bare"} {
		address := fmt.Sprint(serverAddr, ":", port)
		plain := server.listenPlain(address)
		plantSocket(t, filepath.Join(dir, "rnet-"+strings.Repeat("0", 32)+"@"+address+suffix))
		client.process.sharedWait = brief
		conn := client.namespace.dial(client.process, address, DialConfig{Options: Options{ShmDir: dir}, NegotiationTimeout: 2 * brief})
		require.ErrorIs(t, FallbackOf(conn), errUnanswering)
		requireExactStreams(t, conn, accept(t, plain))

		client.process.sharedWait = time.Hour
		client.process.habits.update(netip.MustParseAddrPort(address), func(k *habit) {
			require.False(t, k.waitsResume.IsZero())
			k.waitsResume = time.Now().Add(time.Hour)
		})
		requireExactStreams(t, client.dial(address, DialConfig{}), accept(t, plain))
	}
}

func TestServerThatSpeaksFirstEndsTheWaitForASilentSign(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	plain := server.listenPlain(serverPort)
	plantSocket(t, filepath.Join(dir, "rnet-"+strings.Repeat("0", 32)+"@"+serverPort))
	dial := background(t, func() (net.Conn, error) { return client.tryDial(serverPort, DialConfig{}) })
	sayAndCloseWrite(t, accept(t, plain), "220 ready")
	conn, err := dial()
	require.ErrorContains(t, FallbackOf(closing(t, conn, err)), "answered without a greeting: a NAT")
	requireStream(t, conn, "220 ready")
}

// plantSocket returns a listening socket at path, which accepts nothing by itself.
func plantSocket(t *testing.T, path string) int {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	t.Chdir(filepath.Dir(path))
	require.NoError(t, unix.Bind(fd, &unix.SockaddrUnix{Name: "planted"}))
	require.NoError(t, unix.Listen(fd, 100))
	require.NoError(t, os.Rename("planted", path))
	return fd
}

func TestPlainTwinsSeeNoByteOfOurs(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	twinClient, twinServer := newPair(t, dir)
	client, server := newPair(t, dir)
	ln, plain := twinServer.listen(":7000", ListenConfig{}), server.listenPlain(":7000")

	from := net.Dialer{LocalAddr: &net.TCPAddr{Port: 40000}}
	conn := client.dial(serverPort, DialConfig{Net: from})
	require.ErrorIs(t, FallbackOf(conn), folder.ErrDisowned)
	requireExactStreams(t, conn, accept(t, plain))

	client.process.habits.update(addrPortOf(conn.RemoteAddr()), func(k *habit) { k.disowned.until = time.Now().Add(time.Hour) })
	conn = client.dial(serverPort, DialConfig{})
	require.IsType(t, new(net.TCPConn), conn)
	requireExactStreams(t, conn, accept(t, plain))
	require.NoError(t, plain.Close())
	client.requirePath(serverPort, server.listen(":7000", ListenConfig{}))

	// A knock stands for the very addresses of a plain client.
	conn = twinClient.dialPlain(serverPort, from)
	defer knockFor(t, dir, conn).Withdraw(nil)
	requireExactStreams(t, conn, accept(t, ln))
	// And one has the mark by accident.
	conn = twinClient.dialPlain(serverPort, marking)
	requireExactStreams(t, conn, accept(t, ln))
}

var marking = net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error { return setMark(raw, true, mark{SHM, knocked}) }}

func knockFor(t *testing.T, dir string, conn net.Conn) *folder.Knocks {
	flow := folder.Flow{Source: addrPortOf(conn.LocalAddr()), Destination: addrPortOf(conn.RemoteAddr())}
	signs, err := new(folder.Folders).Signs(dir, flow.Destination)
	require.NoError(t, err)
	knocks, err := signs.Knock(flow)
	require.NoError(t, err)
	knocks.Connected(flow, false)
	return knocks
}

func TestDialerThatIsSlowToNameItsPortIsGreetedAndHoldsUpNobody(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	server.process.crowdedAge, server.process.sharedGrace = 0, 0
	ln := server.listen(":7000", ListenConfig{})
	flow := folder.Flow{Source: netip.MustParseAddrPort(clientAddr + ":40000"), Destination: netip.MustParseAddrPort(serverPort)}
	signs, err := new(folder.Folders).Signs(dir, flow.Destination)
	require.NoError(t, err)
	knocks, err := signs.Knock(flow)
	require.NoError(t, err)
	defer knocks.Withdraw(nil)
	slow := client.dialPlain(serverPort, net.Dialer{Control: marking.Control, LocalAddr: net.TCPAddrFromAddrPort(flow.Source)})

	later := client.dialPlain(serverPort, net.Dialer{})
	require.Equal(t, later.LocalAddr().String(), accept(t, ln).RemoteAddr().String())
	knocks.Connected(flow, false)
	requireNext(t, slow, []byte(greetingMagic)...)
	require.Equal(t, flow.Source.String(), accept(t, ln).RemoteAddr().String())
}

func TestConnectionThatIsNotHeldDoesNotPassOneThatIs(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	server.process.sharedGrace = time.Hour
	ln := server.listen(":7000", ListenConfig{})
	flow := folder.Flow{Source: netip.MustParseAddrPort(clientAddr + ":40000"), Destination: netip.MustParseAddrPort(serverPort)}
	signs, err := new(folder.Folders).Signs(dir, flow.Destination)
	require.NoError(t, err)
	knocks, err := signs.Knock(flow)
	require.NoError(t, err)
	defer knocks.Withdraw(nil)
	held := client.dialPlain(serverPort, net.Dialer{Control: marking.Control, LocalAddr: net.TCPAddrFromAddrPort(flow.Source)})
	knocks.Connected(flow, false)
	requireNext(t, held, []byte(greetingMagic)...)

	turnedAway := client.dialPlain(serverPort, net.Dialer{Control: marking.Control})
	for _, conn := range []net.Conn{held, turnedAway} {
		require.Equal(t, conn.LocalAddr().String(), accept(t, ln).RemoteAddr().String())
	}
}

func TestDialThatDidNotWaitForTheFolderLearnsOfANAT(t *testing.T) {
	needsNAT(t)
	if !inSandbox(t) {
		return
	}
	b := newBridge(t, t.TempDir())
	client, server := b.route(clientAddr), b.route(serverAddr)
	server.listen(":7000", ListenConfig{})
	b.nat("postrouting", "masquerade")
	client.process.habits.update(netip.MustParseAddrPort(serverPort), func(k *habit) { k.waitsResume = time.Now().Add(time.Hour) })
	conn := client.dial(serverPort, DialConfig{})
	require.Eventually(t, func() bool { return errors.Is(FallbackOf(conn), folder.ErrDisowned) }, patience, time.Millisecond)
}

func TestAnothersKnockDoesNotUndoAWithdrawal(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	client.process.sharedWait = 0
	ln := server.listen(":7000", ListenConfig{Net: reusePort}) // which takes nothing before Accept
	conn := client.dial(serverPort, DialConfig{})
	defer knockFor(t, dir, conn).Withdraw(nil)
	file, err := conn.(interface{ File() (*os.File, error) }).File()
	raw, err := net.FileConn(closing(t, file, err))
	closing(t, raw, err)

	accepted := accept(t, ln)
	require.ErrorIs(t, FallbackOf(accepted), folder.ErrWithdrawn)
	requireExactStreams(t, raw, accepted)
}

func TestSocketInThePlaceOfTheDoorIsNeverDialed(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	ln := server.listen(":7000", ListenConfig{})
	l, g := negotiator(ln), new(greeting)
	l.mu.Lock()
	l.nameFolderDoor(g)
	l.mu.Unlock()
	planted := plantSocket(t, filepath.Join(dir, fmt.Sprintf("rnet-%x", g.folderDoor.Append(nil)[:16])))

	_, err := folder.Entrance{Path: dir, Door: g.folderDoor}.Socket()
	require.ErrorContains(t, err, "another socket has taken its name")
	client.requirePath(serverPort, ln) // by a new door
	_, _, err = unix.Accept(planted)
	require.ErrorIs(t, err, unix.EAGAIN)
}

func TestBehindNATConnectionsStayOnTCPAtOnce(t *testing.T) {
	needsNAT(t)
	if !inSandbox(t) {
		return
	}
	b := newBridge(t, t.TempDir())
	client, server, other := b.route(clientAddr), b.route(serverAddr), b.route("198.51.100.4")
	ln := server.listen(":7000", ListenConfig{})
	other.listen(":7000", ListenConfig{})
	client.requirePath(serverPort, ln)

	for _, c := range []struct {
		hook, rule, address string
		client, server      error
	}{
		{"prerouting", "ip daddr 203.0.113.1 tcp dport 80 dnat to " + serverPort, "203.0.113.1:80", errRemote, errUnannounced},
		{"prerouting", "ip daddr 198.51.100.4 dnat to " + serverAddr, "198.51.100.4:7000", folder.ErrDisowned, folder.ErrNoKnock},
		{"postrouting", "ip daddr " + serverAddr + " masquerade", serverPort, folder.ErrDisowned, folder.ErrNoKnock},
		{"postrouting", "tcp dport 7000 snat to " + clientAddr + ":1000", serverPort, folder.ErrDisowned, folder.ErrNoKnock},
	} {
		b.nat(c.hook, c.rule)
		client.process.habits.forget(netip.MustParseAddrPort(serverPort))
		accepted := background(t, ln.Accept)
		dialed := client.dial(c.address, DialConfig{})
		conn, err := accepted()
		closing(t, conn, err)
		assert.ErrorIs(t, FallbackOf(dialed), c.client, c.rule)
		assert.ErrorContains(t, FallbackOf(dialed), "NAT", c.rule)
		assert.ErrorIs(t, FallbackOf(conn), c.server, c.rule)
		assert.ErrorContains(t, FallbackOf(conn), "NAT", c.rule)
		requireExactStreams(t, dialed, conn)
	}

	// A proxy on the host takes the connection, and makes another.
	b.nat("prerouting", "tcp dport 7000 dnat to 198.51.100.1:7100")
	client.process.habits.forget(netip.MustParseAddrPort(serverPort))
	proxy := b.listenPlain(":7100")
	dialed := client.dial(serverPort, DialConfig{})
	assert.ErrorIs(t, FallbackOf(dialed), folder.ErrDisowned)
	requireExactStreams(t, dialed, accept(t, proxy))
	requireExactStreams(t, b.dialPlain(serverPort, net.Dialer{}), accept(t, ln))
}

func TestFolderThatCannotBeUsedFailsNothing(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	dir := t.TempDir()
	client, server := newPair(t, dir)
	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	for path, want := range map[string]error{
		filepath.Join(dir, "missing"): syscall.ENOENT,
		file:                          syscall.ENOTDIR,
		filepath.Join(dir, strings.Repeat("x", 5000)): syscall.ENAMETOOLONG,
		"a\x00b": syscall.EINVAL,
	} {
		client.dir, server.dir = path, path
		ln := server.listen(":7000", ListenConfig{})
		dialed := client.dial(serverPort, DialConfig{})
		accepted := accept(t, ln)
		for _, conn := range []net.Conn{dialed, accepted} {
			assert.ErrorIs(t, FallbackOf(conn), want)
			assert.ErrorContains(t, FallbackOf(conn), "cannot use the shared folder")
		}
		requireExactStreams(t, dialed, accepted)
		require.NoError(t, errors.Join(dialed.Close(), accepted.Close(), ln.Close()))
	}

	long := filepath.Join(dir, strings.Repeat(strings.Repeat("x", 200)+"/", 15))
	require.NoError(t, os.MkdirAll(long, 0o700))
	t.Chdir(long)
	client.dir, server.dir = "./", long
	client.requirePath(serverPort, server.listen(":7000", ListenConfig{}))
}
