package folder

import (
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// patience detects a hang, and says nothing about speed.
const patience = time.Minute

// No packet goes to these.
var (
	service = Service{Addr: netip.MustParseAddrPort("198.51.100.2:7000")}
	flow    = Flow{netip.MustParseAddrPort("198.51.100.3:40000"), service.Addr}
)

// post returns a listener to which every connection seems to have come.
func post(t *testing.T, path string) *Post {
	p, err := new(Folders).Post(path, service)
	require.NoError(t, err)
	t.Cleanup(p.Close)
	p.lobby.mu.Lock()
	defer p.lobby.mu.Unlock()
	_ = unix.Close(int(p.lobby.connections))
	p.lobby.connections = -1
	return p
}

func knock(t *testing.T, path string) *Knocks {
	signs, err := new(Folders).Signs(path, service.Addr)
	require.NoError(t, err)
	k, err := signs.Knock(flow.coming())
	require.NoError(t, err)
	return k
}

func open(t *testing.T, path string) dir {
	d, err := openDir(path)
	require.NoError(t, err)
	t.Cleanup(d.close)
	return d
}

func namesIn(t *testing.T, path string) []string {
	names, err := open(t, path).names()
	require.NoError(t, err)
	return names
}

// leaveDead makes the names that a killed listener leaves.
func leaveDead(t *testing.T, path string) sign {
	d := open(t, path)
	fd, door, err := d.listen()
	require.NoError(t, err)
	s := sign{addr: service.Addr, token: door.token}
	for _, name := range []string{s.name(), s.token.name() + newSuffix} {
		require.NoError(t, unix.Linkat(d.fd, s.token.name(), d.fd, name, 0))
	}
	require.NoError(t, unix.Close(fd))
	return s
}

func TestFormats(t *testing.T) {
	s := sign{netip.MustParseAddrPort("[2001:db8::2]:80"), token{0xab, 15: 1}, true}
	const name = "rnet-ab000000000000000000000000000001@[2001:db8::2]:80.bare"
	require.Equal(t, name, s.name())
	parsed, ok := parseSign(name)
	require.True(t, ok)
	require.Equal(t, s, parsed)
	for _, other := range []string{"", "rnet-", "rnet-ab@1.2.3.4:5", name + "x", name[:38], "app.sock", "rnet-AB000000000000000000000000000001"} {
		assert.False(t, isOurs(other), other)
	}

	const mapped = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\xc6\x33\x64"
	require.Equal(t, "O"+mapped+"\x03\x9c\x40"+mapped+"\x02\x1b\x58", string(encodeMessage(saysConnected, flow)))
}

func TestSweepTakesOnlyOurDeadSockets(t *testing.T) {
	path, elsewhere := t.TempDir(), t.TempDir()
	dead := leaveDead(t, path)
	require.NoError(t, os.Link(filepath.Join(path, dead.name()), filepath.Join(path, "app.sock")))
	require.NoError(t, os.WriteFile(filepath.Join(path, newToken().name()), nil, 0o600))
	require.NoError(t, os.Symlink(filepath.Join(elsewhere, leaveDead(t, elsewhere).name()), filepath.Join(path, newToken().name())))
	post(t, path)
	kept := namesIn(t, path)
	require.Len(t, kept, 5)
	require.NotContains(t, kept, dead.name())
	sweep(path)
	require.ElementsMatch(t, kept, namesIn(t, path))
}

func TestSweepsNeverTakeASocketThatIsBeingMade(t *testing.T) {
	path := t.TempDir()
	var starts sync.WaitGroup
	for range 4 {
		starts.Go(func() {
			for range 50 {
				p, err := new(Folders).Post(path, service)
				if assert.NoError(t, err) {
					assert.FileExists(t, filepath.Join(path, sign{addr: service.Addr, token: p.lobby.door.token}.name()))
					p.Close()
				}
			}
		})
	}
	starts.Wait()
	require.Empty(t, namesIn(t, path))
}

func TestDialerRemovesDeadNamesAndFollowsNoLink(t *testing.T) {
	path, elsewhere := t.TempDir(), t.TempDir()
	leaveDead(t, path)
	live := sign{addr: service.Addr, token: post(t, elsewhere).lobby.door.token}
	require.NoError(t, os.Symlink(filepath.Join(elsewhere, live.name()), filepath.Join(path, live.name())))
	signs, err := new(Folders).Signs(path, service.Addr)
	require.NoError(t, err)
	_, err = signs.Knock(flow.coming())
	require.ErrorIs(t, err, ErrNoSign)
	require.Eventually(t, func() bool { return !signs.listing.folders.sweeping.Load() }, patience, time.Millisecond)
	require.Equal(t, []string{live.name()}, namesIn(t, path))
}

func TestDeadSignIsKnockedAtOnce(t *testing.T) {
	path := t.TempDir()
	dead, p := leaveDead(t, path), post(t, t.TempDir())
	signs, err := new(Folders).Signs(path, service.Addr)
	require.NoError(t, err)
	signs.listing.folders.sweeping.Store(true)
	_, err = signs.Knock(flow.coming())
	require.ErrorIs(t, err, ErrNoSign)
	require.FileExists(t, filepath.Join(path, dead.token.name()), "the dial itself does not sweep")

	require.NoError(t, os.Link(filepath.Join(p.lobby.key.path, p.lobby.door.token.name()), filepath.Join(path, dead.name())))
	_, err = signs.Knock(flow.coming())
	require.ErrorIs(t, err, ErrNoSign, "a second knock would have been answered")
}

func TestListenerTouchesOnlyTheSignsOfItsPort(t *testing.T) {
	path, f, port := t.TempDir(), new(Folders), uint16(0)
	listen := func() {
		port++
		p, err := f.Post(path, Service{Addr: netip.AddrPortFrom(service.Addr.Addr(), port)})
		require.NoError(t, err)
		t.Cleanup(p.Close)
	}
	first := testing.AllocsPerRun(5, listen)
	for range 300 {
		listen()
	}
	require.Less(t, testing.AllocsPerRun(5, listen), first+8)
	require.Len(t, namesIn(t, path), 1+int(port))
}

func TestListingFollowsTheFolder(t *testing.T) {
	path, f := t.TempDir(), new(Folders)
	require.Eventually(t, func() bool {
		first, _ := f.list(path)
		second, _ := f.list(path)
		return first == second
	}, patience, fineTick/4)
	_, err := f.Signs(path, service.Addr)
	require.ErrorIs(t, err, ErrNoSign)
	post(t, path)
	_, err = f.Signs(path, service.Addr)
	require.NoError(t, err)
}

func TestPromiseAndWithdrawalExcludeEachOther(t *testing.T) {
	path := t.TempDir()
	p := post(t, path)
	for port := range uint16(200) {
		f, k := Flow{netip.AddrPortFrom(flow.Source.Addr(), 1+port), flow.Destination}, knock(t, path)
		withdrawn := make(chan bool)
		go func() {
			k.Connected(f, false)
			withdrawn <- k.Withdraw(nil)
		}()
		_, err := p.Promise(f, nil)
		require.Equal(t, err == nil, <-withdrawn, "%v", err)
	}
}

func TestBareDialThatAnotherHasGreetedIsNoLongerExpected(t *testing.T) {
	path := t.TempDir()
	p := post(t, path)
	k := knock(t, path)
	k.Connected(flow, true)
	require.Eventually(t, p.ExpectsBare, patience, time.Millisecond)
	k.Withdraw(new(GreetingID))
	require.Eventually(t, func() bool { return !p.Expects() }, patience, time.Millisecond)
	require.False(t, p.ExpectsBare())
}

func TestKnocksAreBoundedInNumberAndTime(t *testing.T) {
	path := t.TempDir()
	p := post(t, path)
	k := knock(t, path)
	defer k.Withdraw(nil)
	k.Connected(flow, false)
	require.Eventually(t, p.Expects, patience, time.Millisecond)

	l := p.lobby
	l.mu.Lock()
	l.expire(time.Now().Add(2 * Lifetime))
	assert.Zero(t, len(l.byDescriptor)+len(l.byFlow)+len(l.withdrawn))
	l.mu.Unlock()
	<-k.Declined()
	require.False(t, p.Expects())

	k = knock(t, path)
	defer k.Withdraw(nil)
	k.Connected(flow, false)
	require.Eventually(t, p.folders.TurnAway, patience, time.Millisecond)
	<-k.Declined()

	for range maxKnocks {
		post(t, path)
	}
	signs, err := new(Folders).Signs(path, service.Addr)
	require.NoError(t, err)
	_, err = signs.Knock(flow.coming())
	require.ErrorContains(t, err, "more than 64 processes")
}

func TestLobbyHangsUpOnNonsense(t *testing.T) {
	path := t.TempDir()
	p := post(t, path)
	coming, connected := encodeMessage(saysComing, flow), encodeMessage(saysConnected, flow)
	for name, messages := range map[string][][]byte{
		"short": {coming[:5]}, "long": {make([]byte, 4096)}, "out of turn": {connected}, "twice": {coming, coming},
		"no port": {coming, encodeMessage(saysConnected, flow.coming())},
	} {
		n, err := open(t, path).node(p.lobby.door.token.name())
		require.NoError(t, err)
		fd, err := n.connect(unix.SOCK_SEQPACKET)
		n.close()
		require.NoError(t, err)
		file := os.NewFile(uintptr(fd), name)
		for _, message := range messages {
			_, err := file.Write(message)
			require.NoError(t, err, name)
		}
		require.NoError(t, file.SetReadDeadline(time.Now().Add(Lifetime/2)))
		_, err = file.Read(make([]byte, 1))
		assert.ErrorIs(t, err, io.EOF, name)
		require.NoError(t, file.Close())
	}
}

func TestConnectionTable(t *testing.T) {
	table := openConnectionTable()
	defer unix.Close(int(table))
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	conn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	f := Flow{netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort(ln.Addr().String())}
	assert.False(t, table.lacks(f))
	f.Source = flow.Source
	assert.True(t, table.lacks(f))
}
