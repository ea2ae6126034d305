package survive

import (
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
)

// A rehearsal tries the script itself with no guests: two processes on loopback,
// whose paths are on shm. It runs no command. A fault of one link breaks the paths
// once, and one of both breaks them until the repair.
var rehearsal = os.Getenv("RNET_TEST_REHEARSAL") != ""

func pathTransport() rnet.Transport {
	if rehearsal {
		return rnet.SHM
	}
	return rnet.RDMA
}

// A link is one of lab/rdma-vm's that has Soft-RoCE.
type link struct{ name, device string }

var links = []link{{"rd0", "rxe0"}, {"rd1", "rxe1"}}

func (l link) removeDevice() string { return "rdma link delete " + l.device }
func (l link) addDevice() string    { return "rdma link add " + l.device + " type rxe netdev " + l.name }

// fabricAddr maps each guest's address on mgmt to the one on rd0.
func fabricAddr(host netip.Addr) netip.Addr {
	for management, fabric := range map[string]string{"MGMT_IP": "RDMA_IP", "MGMT_PEER": "RDMA_PEER"} {
		if !rehearsal && host.Unmap().String() == os.Getenv(management) {
			return netip.MustParseAddr(os.Getenv(fabric))
		}
	}
	return netip.Addr{}
}

// change is Change that a rehearsal leaves out.
func (g *guest) change(command string, undo ...string) (restore func()) {
	g.Helper()
	if rehearsal {
		g.Logf("would run %q, and later %q", command, undo)
		return func() {}
	}
	return g.Change(command, undo...)
}

// addFilter loads the kernel's modules, which is slow, ahead of the first drop. The
// filter sees packets arrive: a drop on the way out would be reported to Soft-RoCE.
func (g *guest) addFilter() {
	g.Helper()
	g.change("nft add table ip faults ; add chain ip faults arriving { type filter hook input priority 0 ; }", "nft delete table ip faults")
}

// dropRoCE drops the RoCE packets that match, as nft words it.
func (g *guest) dropRoCE(match string) (restore func()) {
	g.Helper()
	return g.change("nft add rule ip faults arriving "+match+" udp dport 4791 drop", "nft flush chain ip faults arriving")
}

// breakSHM shuts down the socket of each of this process's paths.
func breakSHM() {
	const firstAfterStderr, limit = 3, 256
	for fd := firstAfterStderr; fd < limit; fd++ {
		peer, _ := unix.Getpeername(fd)
		if _, local := peer.(*unix.SockaddrUnix); local {
			_ = unix.Shutdown(fd, unix.SHUT_RDWR)
		}
	}
}
