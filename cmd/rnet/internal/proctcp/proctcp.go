// Package proctcp reads the tables /proc/net/tcp and tcp6, which every user may.
package proctcp

import (
	"encoding/binary"
	"fmt"
	"iter"
	"net/netip"
	"strconv"
	"strings"
)

// A Socket is a line of a table. Its addresses are unmapped.
type Socket struct {
	Local, Remote        netip.AddrPort
	State                uint8
	SendQueue, RecvQueue uint32
	UID                  int
	// Inode is zero until a process has accepted it, and once that has closed it.
	Inode uint64
}

// Parse iterates over the sockets of one table, or of both joined.
func Parse(tables string) iter.Seq[Socket] {
	return func(yield func(Socket) bool) {
		for line := range strings.Lines(tables) {
			var s Socket
			var local, remote, skipped string
			_, err := fmt.Sscanf(line, "%s %s %s %x %x:%x %s %s %d %s %d",
				&skipped, &local, &remote, &s.State, &s.SendQueue, &s.RecvQueue, &skipped, &skipped, &s.UID, &skipped, &s.Inode)
			if s.Local, s.Remote = parseEnd(local), parseEnd(remote); err == nil && !yield(s) {
				return
			}
		}
	}
}

// parseEnd reads an address that is printed as 32-bit words of the host, and a port.
func parseEnd(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, err := strconv.ParseUint(words[:8], 16, 32)
		if err != nil {
			return netip.AddrPort{}
		}
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	ip, ok := netip.AddrFromSlice(raw)
	port, err := strconv.ParseUint(portText, 16, 16)
	if !ok || err != nil {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip.Unmap(), uint16(port))
}
