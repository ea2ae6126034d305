package conns

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// procTable is for a namespace that we may not enter, or a kernel with no sock_diag. It has no byte counts.
func procTable(p *process) (socketTable, error) {
	table := socketTable{}
	if err := table.readProc(p, "net/tcp"); err != nil {
		return nil, err
	}
	if err := table.readProc(p, "net/tcp6"); err != nil && !isGone(err) { // a kernel may lack IPv6
		return nil, err
	}
	return table, nil
}

func (t socketTable) readProc(p *process, name string) error {
	file, err := p.open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		var slot, local, remote, skipped string
		var state tcpState
		var sendQueue, recvQueue uint32
		var inode uint64
		_, err := fmt.Sscanf(lines.Text(), "%s %s %s %x %x:%x %s %s %s %s %d",
			&slot, &local, &remote, &state, &sendQueue, &recvQueue, &skipped, &skipped, &skipped, &skipped, &inode)
		if err == nil && stateNames[state] != "" {
			t[inode] = newSocket(ends{procAddr(local), procAddr(remote)}, state, sendQueue, recvQueue)
		}
	}
	return lines.Err()
}

// procAddr reads an address, which the kernel prints as words in the host's byte order.
func procAddr(s string) netip.AddrPort {
	words, portText, _ := strings.Cut(s, ":")
	ip, _ := hex.DecodeString(words)
	for i := 0; i+4 <= len(ip); i += 4 {
		binary.NativeEndian.PutUint32(ip[i:], binary.BigEndian.Uint32(ip[i:]))
	}
	addr, _ := netip.AddrFromSlice(ip)
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port))
}
