package negotiate

import (
	"fmt"
	"strings"
)

// A Kind is a transport. Its value goes on the wire, in the proof.
type Kind uint8

// The transports.
const (
	TCP Kind = iota
	SHM
	RDMA
	kindCount
)

// fastKinds are the transports that can replace TCP, best first.
var fastKinds = [...]Kind{SHM, RDMA}

var kindNames = [kindCount]string{TCP: "tcp", SHM: "shm", RDMA: "rdma"}

func (k Kind) String() string {
	if k >= kindCount {
		return fmt.Sprintf("Transport(%d)", uint8(k))
	}
	return kindNames[k]
}

func parseKind(name string) (Kind, bool) {
	for kind, known := range kindNames {
		if strings.EqualFold(name, known) {
			return Kind(kind), true
		}
	}
	return 0, false
}

// A network is one of the names that this package serves.
type network struct {
	name string
	// kind is the only transport, or TCP where the ends negotiate.
	kind Kind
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
