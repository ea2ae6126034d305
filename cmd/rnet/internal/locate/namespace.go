package locate

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// A namespace is a network namespace, as /proc shows it through its processes.
// Every user may read those tables, unless /proc is mounted with hidepid.
type namespace struct {
	members []Process
	own     bool
}

// namespaces returns this process's namespace, and then all others that have a
// process in view.
func namespaces() []*namespace {
	// A table has one inode for each namespace. Reading ns/net would take privilege.
	self, err := os.Stat("/proc/self/net/tcp")
	if err != nil {
		return nil
	}
	tables, all := []os.FileInfo{self}, []*namespace{{own: true}}
	for _, p := range processes() {
		table, err := os.Stat(p.path("net/tcp"))
		if err != nil {
			continue // it has ended
		}
		i := slices.IndexFunc(tables, func(known os.FileInfo) bool { return os.SameFile(known, table) })
		if i < 0 {
			i, tables, all = len(all), append(tables, table), append(all, new(namespace))
		}
		all[i].members = append(all[i].members, p)
	}
	return all
}

// read returns a file of /proc/net, through any member that is still there.
func (n *namespace) read(name string) string {
	if n.own {
		return readFile("/proc/self/net/" + name)
	}
	for _, p := range n.members {
		if text, err := os.ReadFile(p.path("net/" + name)); err == nil {
			return string(text)
		}
	}
	return ""
}

func (n *namespace) sockets() []socket { return parseSockets(n.read("tcp") + n.read("tcp6")) }

// addresses leaves out loopback and link-local ones.
func (n *namespace) addresses() (all []netip.Addr) {
	add := func(ip netip.Addr) {
		if ip.IsGlobalUnicast() && !slices.Contains(all, ip) {
			all = append(all, ip)
		}
	}
	var leaf netip.Addr
	for line := range strings.Lines(n.read("fib_trie")) {
		line = strings.TrimSpace(line)
		if text, isLeaf := strings.CutPrefix(line, "|-- "); isLeaf {
			leaf, _ = netip.ParseAddr(text)
		} else if line == "/32 host LOCAL" {
			add(leaf)
		}
	}
	for line := range strings.Lines(n.read("if_inet6")) {
		text, _, _ := strings.Cut(line, " ")
		raw, _ := hex.DecodeString(text)
		ip, _ := netip.AddrFromSlice(raw)
		add(ip)
	}
	return all
}

// offersSHM reports whether a listener of rnet has a port on shm.
func (n *namespace) offersSHM(port uint16) bool {
	return strings.Contains(n.read("unix"), fmt.Sprintf(" @rnet-shm/%d/", port))
}

// describe returns the server that has the first of some sockets that is held.
func (n *namespace) describe(at netip.AddrPort, held ...socket) Server {
	s := Server{Address: at, OtherNamespace: !n.own, OffersSHM: n.offersSHM(at.Port()), UID: UnknownUser}
	if held = slices.DeleteFunc(held, func(s socket) bool { return s.inode == 0 }); len(held) == 0 {
		return s
	}
	s.UID = held[0].uid
	for _, socket := range held {
		if i := slices.IndexFunc(n.members, func(p Process) bool { return p.holds(socket) }); i >= 0 {
			s.Process = n.members[i]
			break
		}
	}
	return s
}

func processes() (all []Process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			all = append(all, Process(pid))
		}
	}
	slices.Sort(all)
	return all
}

// SeesWholeHost reports whether /proc shows every process of the host.
func SeesWholeHost() bool {
	const initial = "pid:[4026531836]" // PROC_PID_INIT_INO
	own, _ := os.Readlink("/proc/self/ns/pid")
	return own == initial && readFile("/proc/1/net/dev") != ""
}

func readFile(path string) string {
	text, _ := os.ReadFile(path) // what cannot be read is not known
	return string(text)
}
