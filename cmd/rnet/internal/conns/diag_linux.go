package conns

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/tcpinfo"
)

// These are the structures of sock_diag(7).
type (
	diagID struct {
		LocalPort, RemotePort [2]byte
		Local, Remote         [16]byte
		Interface             uint32
		Cookie                [2]uint32
	}
	diagRequest struct {
		Header                          unix.NlMsghdr
		Family, Protocol, Extensions, _ uint8
		States                          uint32
		ID                              diagID
	}
	diagReply struct {
		Family, State, Timer, Retransmits         uint8
		ID                                        diagID
		Expires, RecvQueue, SendQueue, UID, Inode uint32
	}
)

// diagInfo is INET_DIAG_INFO, the attribute that holds a tcp_info.
const diagInfo = 2

// diagTable asks the kernel as ss does.
func diagTable(namespace *os.File) (socketTable, error) {
	fd, err := netlinkIn(namespace)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	table := socketTable{}
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		if err := table.dump(fd, family); err != nil {
			return nil, err
		}
	}
	return table, nil
}

func (t socketTable) dump(fd int, family uint8) error {
	request := diagRequest{Family: family, Protocol: unix.IPPROTO_TCP, Extensions: 1 << (diagInfo - 1)}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP}
	for state := range stateNames {
		request.States |= 1 << state
	}
	encoded, _ := binary.Append(nil, binary.NativeEndian, request)
	if _, err := unix.Write(fd, encoded); err != nil {
		return err
	}
	for buffer := make([]byte, 32<<10); ; {
		n, err := unix.Read(fd, buffer)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Type != unix.NLMSG_DONE && m.Header.Type != unix.NLMSG_ERROR {
				t.addReply(m.Data)
			} else if len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) != 0 {
				return errors.New("the kernel has no sock_diag for TCP")
			} else {
				return nil
			}
		}
	}
}

func (t socketTable) addReply(data []byte) {
	var reply diagReply
	size, err := binary.Decode(data, binary.NativeEndian, &reply)
	if err != nil {
		return
	}
	addr := func(ip [16]byte, port [2]byte) netip.AddrPort {
		parsed := netip.AddrFrom16(ip).Unmap()
		if reply.Family == unix.AF_INET {
			parsed = netip.AddrFrom4([4]byte(ip[:]))
		}
		return netip.AddrPortFrom(parsed, binary.BigEndian.Uint16(port[:]))
	}
	id := &reply.ID
	socket := newSocket(ends{addr(id.Local, id.LocalPort), addr(id.Remote, id.RemotePort)}, tcpState(reply.State), reply.SendQueue, reply.RecvQueue)
	socket.count(attribute(data[size:], diagInfo))
	t[uint64(reply.Inode)] = socket
}

func attribute(attributes []byte, kind uint16) []byte {
	for len(attributes) >= unix.SizeofRtAttr {
		length := int(binary.NativeEndian.Uint16(attributes))
		if length < unix.SizeofRtAttr || length > len(attributes) {
			break
		}
		if binary.NativeEndian.Uint16(attributes[2:]) == kind {
			return attributes[unix.SizeofRtAttr:length]
		}
		attributes = attributes[min((length+unix.RTA_ALIGNTO-1)&^(unix.RTA_ALIGNTO-1), len(attributes)):]
	}
	return nil
}

// count takes the program's bytes from a tcp_info, which has them since Linux 4.19.
func (s *tcpSocket) count(raw []byte) {
	var info unix.TCPInfo
	if copy(unsafe.Slice((*byte)(unsafe.Pointer(&info)), unsafe.Sizeof(info)), raw) <= int(unsafe.Offsetof(info.Bytes_retrans)) {
		return
	}
	if t, ok := tcpinfo.In(&info); ok {
		s.written, s.read, s.counted = new(t.Written), new(t.Arrived-min(uint64(s.recvQueue), t.Arrived)), time.Now()
	}
}
