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
	control(ln.(socketListener), func(fd int) {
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
