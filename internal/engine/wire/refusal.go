package wire

import (
	"cmp"
	"fmt"
)

// A Refusal is why a listener turned a request down.
type Refusal uint8

// The refusals.
const (
	RefusedHandshake Refusal = iota + 1
	RefusedVersion
	RefusedBacklog
	RefusedResources
	RefusedFilter
	// The rest concern the negotiation of network tcp.
	RefusedNoOffer
	RefusedOffer
	RefusedJoin
	RefusedOfferSource
	RefusedMarks
	RefusedShared
	RefusedSharedBare
)

var refusalTexts = map[Refusal]string{
	RefusedHandshake:   "the listener could not read the handshake",
	RefusedVersion:     "the listener speaks another protocol version",
	RefusedBacklog:     "the listener's backlog is full",
	RefusedResources:   "the listener is out of memory, descriptors or queue pairs (its log names the limit)",
	RefusedFilter:      "the listener does not admit this peer",
	RefusedNoOffer:     "the listener is on network tcp, so dial it on network tcp",
	RefusedOffer:       "the listener is on network shm or rdma, not tcp",
	RefusedJoin:        "the listener has no such connection",
	RefusedOfferSource: "the listener cannot tell that the offer comes from the TCP client's host",
	RefusedMarks:       "the listener's kernel does not show the mark of a TCP connection",
	RefusedShared:      "the listener shares its port, so the process that accepts gives the path",
	RefusedSharedBare:  "the listener shares its port and forbids TCP, so the process that accepts gives the path",
}

func (r Refusal) Error() string {
	return cmp.Or(refusalTexts[r], fmt.Sprintf("the listener gave reason %d", uint8(r)))
}

// Marshal encodes the private data of a rejection.
func (r Refusal) Marshal(ours Versions) []byte { return append(appendPrefix(ours), byte(r)) }

// ParseRefusal returns the reason in the private data of a rejection, or nil if
// no rnet listener wrote it.
func ParseRefusal(b []byte, ours Versions) error {
	peers, err := parsePrefix(b)
	switch {
	case err != nil || len(b) == prefixSize:
		return nil //nolint:nilerr // a rejection need not give a reason
	case Refusal(b[prefixSize]) == RefusedVersion:
		return &VersionError{ours, peers}
	}
	return Refusal(b[prefixSize])
}
