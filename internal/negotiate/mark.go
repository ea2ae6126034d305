package negotiate

import (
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

// kernelShowsMarks asks with a connection of its own, since any client can arrive
// with the TTL that a kernel without marks reports.
var kernelShowsMarks = sync.OnceValue(func() bool {
	ln, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return false
	}
	defer ln.Close()
	client, err := net.DialTimeout("tcp4", ln.Addr().String(), time.Second)
	if err != nil {
		return false
	}
	defer client.Close()
	_ = ln.SetDeadline(time.Now().Add(time.Second))
	server, err := ln.AcceptTCP()
	if err != nil {
		return false
	}
	defer reset(server)
	return addrPortOf(server.RemoteAddr()) != addrPortOf(client.LocalAddr()) || arrivalTTL(server, true) > 1
})
