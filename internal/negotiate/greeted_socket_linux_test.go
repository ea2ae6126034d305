package negotiate

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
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
