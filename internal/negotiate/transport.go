package negotiate

import "fmt"

// A Transport is a transport. Its value goes on the wire, in the proof.
type Transport uint8

// The transports.
const (
	TCP Transport = iota
	SHM
	RDMA
	transportCount
)

// fastTransports are the transports that can replace TCP, best first.
var fastTransports = [...]Transport{SHM, RDMA}

var transportNames = [transportCount]string{TCP: "tcp", SHM: "shm", RDMA: "rdma"}

func (k Transport) String() string {
	if k >= transportCount {
		return fmt.Sprintf("Transport(%d)", uint8(k))
	}
	return transportNames[k]
}

// A network is one of the names that this package serves.
type network struct {
	name string
	// transport is the only transport, or TCP where the ends negotiate.
	transport Transport
	// family is "4", "6" or, for both, empty.
	family string
}

func parseNetwork(name string) (network, bool) {
	switch name {
	case "tcp", "tcp4", "tcp6":
		return network{name, TCP, name[len("tcp"):]}, true
	case "rdma", "rdma4", "rdma6":
		return network{name, RDMA, name[len("rdma"):]}, true
	case "shm":
		return network{name, SHM, ""}, true
	}
	return network{}, false
}

// tcp is the network of package net with the same address family.
func (n network) tcp() string { return "tcp" + n.family }
