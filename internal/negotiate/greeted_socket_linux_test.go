package negotiate

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/anchor"
)

func fileOf(conn net.Conn) (*os.File, error) {
	return conn.(interface{ File() (*os.File, error) }).File()
}

// A full queue, a lost packet or TCP_DEFER_ACCEPT ends the server's handshake long after
// the dialer's. The connection then seems young to the listener.
func TestFileFromAfarSeesNoGreetingAfterALateHandshake(t *testing.T) {
	host := HostConfig{RDMA: newAdapter(t)}
	ln, p := newProcess(t, host).unhurried().listen(ListenConfig{}), newProcess(t, host).afar()
	p.afarWait = brief
	control(ln.(SocketListener), func(fd int) {
		require.NoError(t, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 60))
	})
	client := p.dial(ln, patient)
	file, err := fileOf(client)
	taken, err := net.FileConn(closing(t, file, err))
	require.NoError(t, client.Close())
	require.NoError(t, send(closing(t, taken, err), 'a'))
	server := accept(t, ln)
	requireNext(t, server, 'a')
	requireExactStreams(t, taken, server)
}

func TestFileIsRefusedWhileAStrangersInvitationStands(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) }
	ln, p, cfg := spawn().adopt(listenPlain(t), ListenConfig{}), spawn(), patient
	p.afarWait, p.fileWait = brief, brief
	source := listenPlain(t)
	require.NoError(t, source.Close())
	cfg.Net.LocalAddr = source.Addr()
	stranger, err := net.Listen("unix", invitationName(source.Addr(), ln.Addr()).Name)
	closing(t, stranger, err)

	client := p.dial(ln, cfg)
	_, err = fileOf(client)
	require.ErrorIs(t, err, errGreetingDue)
	requireExactStreams(t, client, accept(t, ln))
}

func TestWhoeverLooksFirstTellsAResetFromAnEnd(t *testing.T) {
	for name, look := range map[string]func(*greetedSocket){
		"Due":     func(s *greetedSocket) { s.Due() },
		"Read":    func(s *greetedSocket) { _, _ = s.Read(make([]byte, 1)) },
		"Peek":    func(s *greetedSocket) { _, _ = s.Peek(make([]byte, 1)) },
		"RuleOut": func(s *greetedSocket) { _ = s.RuleOut() },
	} {
		for _, resets := range []bool{true, false} {
			ln := listenPlain(t)
			tcp, server := dialPlain(t, ln).(*net.TCPConn), accept(t, ln).(*net.TCPConn)
			socket, err := anchor.NewSocket(tcp)
			require.NoError(t, err)
			if resets {
				require.NoError(t, server.SetLinger(0))
			}
			require.NoError(t, server.Close())
			require.Eventually(t, func() bool { return !isIdle(tcp) }, patience, time.Millisecond)

			s := &greetedSocket{Socket: socket, tcp: tcp, settled: make(chan struct{})}
			look(s)
			require.True(t, s.isSettled, name)
			require.Equal(t, resets, s.wasReset, name)
			require.NoError(t, s.Close())
		}
	}
}
