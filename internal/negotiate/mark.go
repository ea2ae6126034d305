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
	// late says that the offer has yet to be made, and may not be.
	late bool
}

// maxMarkHops is how many routers may lie between two hosts.
const maxMarkHops = 18

var markTTLs = map[mark]int{{RDMA, true}: 149, {RDMA, false}: 179, {SHM, false}: 183, {SHM, true}: 187}

// markOf returns the mark of packets that arrive with a TTL.
func markOf(ttl int) mark {
	if ttl <= 128 {
		return mark{}
	}
	for m, start := range markTTLs {
		if ttl == start || m.transport == RDMA && ttl < start && ttl >= start-maxMarkHops {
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
