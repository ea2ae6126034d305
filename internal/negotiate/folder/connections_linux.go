package folder

import (
	"encoding/binary"
	"math"

	"golang.org/x/sys/unix"
)

// A connectionTable is the TCP connections of the network namespace in which it was opened.
// It is negative where the process may not ask.
type connectionTable int

func openConnectionTable() connectionTable {
	fd, _ := openNetlink(unix.NETLINK_SOCK_DIAG)
	return connectionTable(fd)
}

// lacks reports that f has surely not arrived here. It asks twice, since a lookup can
// miss a connection at the moment when its handshake ends.
func (t connectionTable) lacks(f Flow) bool {
	for range 2 {
		if state, known := t.stateOf(f); !known || state != unix.BPF_TCP_LISTEN && state != unix.BPF_TCP_TIME_WAIT {
			return false
		}
	}
	return true
}

// stateOf finds the socket that would get f's packets, which is the listener if no
// other is. So to find none shows only that the kernel cannot look.
func (t connectionTable) stateOf(f Flow) (state byte, known bool) {
	var request [56]byte // struct inet_diag_req_v2
	if request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP; f.Destination.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[8:], f.Destination.Port())
	binary.BigEndian.PutUint16(request[10:], f.Source.Port())
	copy(request[12:], f.Destination.Addr().AsSlice())
	copy(request[28:], f.Source.Addr().AsSlice())
	native.PutUint64(request[48:], math.MaxUint64) // any cookie
	if sendNetlink(int(t), unix.SOCK_DIAG_BY_FAMILY, 0, request[:]) != nil {
		return 0, false
	}
	var reply [unix.SizeofNlMsghdr + 2]byte // up to the state in struct inet_diag_msg
	n, _ := unix.Read(int(t), reply[:])
	return reply[len(reply)-1], n == len(reply) && native.Uint16(reply[4:]) == unix.SOCK_DIAG_BY_FAMILY
}
