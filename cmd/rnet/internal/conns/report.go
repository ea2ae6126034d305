// Package conns finds the host's rnet connections from outside their processes. It
// joins what package beacon shows with what the kernel knows of each TCP socket.
package conns

import (
	"cmp"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"sync"
	"time"
)

// A Report is the connections at one moment.
type Report struct {
	Time  time.Time `json:"time"`
	Conns []Conn    `json:"conns"`
	// Incomplete has the processes of which something is missing.
	Incomplete []Gap `json:"incomplete"`

	hasRates bool
}

// A Process has the ids of the watcher's namespaces.
type Process struct {
	PID  int    `json:"pid"`
	Name string `json:"process"`
	UID  int    `json:"uid"`
}

// A Gap says why a process is not shown in full.
type Gap struct {
	Process
	Why string `json:"why"`
}

// A Conn is one end of a connection. What is not known is nil or empty.
type Conn struct {
	Process
	Local     string    `json:"local"`
	Remote    string    `json:"remote"`
	Started   time.Time `json:"started"`
	Transport string    `json:"transport"`
	Device    string    `json:"device,omitempty"`
	Carrier   string    `json:"carrier"`
	TCPState  string    `json:"tcpState,omitempty"`
	// Written and Read count the program's bytes, and the rates are for a second.
	Written   *uint64  `json:"bytesWritten"`
	Read      *uint64  `json:"bytesRead"`
	WriteRate *float64 `json:"writeRate,omitempty"`
	ReadRate  *float64 `json:"readRate,omitempty"`
	// TCPWritten and TCPRead count what kernel TCP has carried, resent bytes too.
	TCPWritten *uint64 `json:"tcpBytesWritten"`
	TCPRead    *uint64 `json:"tcpBytesRead"`
	// The queues sum the process's and the kernel's. With no Transport they are the kernel's alone.
	SendQueue int     `json:"sendQueue"`
	RecvQueue int     `json:"recvQueue"`
	Moves     *uint64 `json:"moves"`
	LastMove  string  `json:"lastMove,omitempty"`
	Reason    string  `json:"reason,omitempty"`
	Why       string  `json:"why,omitempty"`
	// The peer's ids, on shm, are those of the process's own namespaces.
	PeerPID *int `json:"peerPID,omitempty"`
	PeerUID *int `json:"peerUID,omitempty"`

	// counted is when the bytes were.
	counted time.Time
}

// A Scanner makes reports. Empty lists choose everything.
type Scanner struct {
	Ports []int
	// Processes has ids and names.
	Processes []string
	// Patience is how long a process may take to answer.
	Patience time.Duration

	// busy has the pid of each look that is under way, or stuck in the kernel.
	busy sync.Map
}

// maxName is the length to which Linux cuts the name of a process.
const maxName = 15

func (s *Scanner) choosesProcess(p Process) bool {
	return len(s.Processes) == 0 || slices.ContainsFunc(s.Processes, p.is)
}

// is takes an id, a name, or the path of a program.
func (p Process) is(wanted string) bool {
	if pid, err := strconv.Atoi(wanted); err == nil {
		return pid == p.PID
	}
	named := func(name string) bool { return name[:min(len(name), maxName)] == p.Name }
	return named(wanted) || named(path.Base(wanted))
}

func (s *Scanner) choosesConn(c *Conn) bool {
	return len(s.Ports) == 0 || slices.Contains(s.Ports, int(parseAddr(c.Local).Port())) || slices.Contains(s.Ports, int(parseAddr(c.Remote).Port()))
}

// parseAddr spells an address as the kernel's tables do.
func parseAddr(s string) netip.AddrPort {
	addr, _ := netip.ParseAddrPort(s)
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

func (r *Report) sort() {
	slices.SortFunc(r.Conns, func(a, b Conn) int {
		if order := cmp.Or(cmp.Compare(a.PID, b.PID), a.Started.Compare(b.Started)); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(a.Local, b.Local), cmp.Compare(a.Remote, b.Remote))
	})
	slices.SortStableFunc(r.Incomplete, func(a, b Gap) int { return cmp.Compare(a.PID, b.PID) })
}
