package negotiate

import (
	"errors"
	"net"
	"sync"
	"time"
)

// A mark is the TTL, or hop limit, of a dialer's TCP packets. It tells a listener
// that this very socket expects a greeting, which no other process can fake, and
// it costs a plain server nothing. Systems start at 64, 128 or 255.
type mark struct {
	// transport is TCP for a connection with no mark.
	transport Transport
	kind      markKind
}

type markKind uint8

const (
	ordinary markKind = iota
	// late says that the offer has yet to be made, and may not be.
	late
	// invited says to greet only while the dialer's invitation stands, and
	// invitedBare also that the path is to be bare. They stay within a host.
	invited
	invitedBare
	// knocked says to greet only while the dialer's knock in the shared folder stands.
	knocked
)

func (m mark) invites() bool { return m.kind == invited || m.kind == invitedBare }

// maxMarkHops is how many routers may lie between two hosts, and maxKnockedHops
// between two namespaces of one host.
const maxMarkHops, maxKnockedHops = 18, 8

// hops is by how much the TTL may have fallen.
func (m mark) hops() int {
	switch {
	case m.kind == knocked:
		return maxKnockedHops
	case m.transport == RDMA && !m.invites():
		return maxMarkHops
	}
	return 0
}

var markTTLs = map[mark]int{
	{RDMA, late}: 149, {SHM, knocked}: 159, {RDMA, ordinary}: 179, {SHM, ordinary}: 183, {SHM, late}: 187,
	{SHM, invited}: 189, {SHM, invitedBare}: 190, {RDMA, invited}: 193, {RDMA, invitedBare}: 194,
}

// markOf returns the mark of packets that arrive with a TTL.
func markOf(ttl int) mark {
	if ttl <= 128 {
		return mark{}
	}
	for m, start := range markTTLs {
		if ttl <= start && ttl >= start-m.hops() {
			return m
		}
	}
	return mark{}
}

// markSupport remembers whether the kernel shows marks, once that is known.
type markSupport struct {
	mu            sync.Mutex
	known, hidden bool
}

// hidesMarks asks with a connection of its own, since any client can arrive with the
// TTL that a kernel without marks reports. A failure to ask proves nothing.
func (h *Host) hidesMarks() bool {
	s := &h.marks
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.known {
		ttl, err := h.loopbackTTL()
		s.known, s.hidden = err == nil, err == nil && ttl <= 1
	}
	return s.hidden
}

// loopbackTTL returns the TTL that the kernel reports for an ordinary connection.
func (h *Host) loopbackTTL() (int, error) {
	ln, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	defer ln.Close()
	client, err := net.DialTimeout("tcp4", ln.Addr().String(), time.Second)
	if err != nil {
		return 0, err
	}
	defer client.Close()
	_ = ln.SetDeadline(time.Now().Add(time.Second))
	server, err := ln.AcceptTCP()
	if err != nil {
		return 0, err
	}
	defer reset(server)
	if addrPortOf(server.RemoteAddr()) != addrPortOf(client.LocalAddr()) {
		return 0, errors.New("a stranger has connected first")
	}
	return h.arrivalTTL(server, true), nil
}
