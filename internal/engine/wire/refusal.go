package wire

import "fmt"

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
	RefusedOfferVersion
	RefusedOfferSource
)

func (r Refusal) Error() string {
	switch r {
	case RefusedHandshake:
		return "the listener could not read the handshake"
	case RefusedVersion:
		return "the listener speaks another protocol version"
	case RefusedBacklog:
		return "the listener's backlog is full"
	case RefusedResources:
		return "the listener is out of memory, descriptors or queue pairs (its log names the limit)"
	case RefusedFilter:
		return "the listener does not admit this peer"
	case RefusedNoOffer:
		return "the listener is on network tcp, so dial it on network tcp"
	case RefusedOffer:
		return "the listener is on network shm or rdma, not tcp"
	case RefusedOfferVersion:
		return "the listener speaks another version of the negotiation"
	case RefusedOfferSource:
		return "the listener cannot tell that the offer comes from the TCP client's host"
	}
	return fmt.Sprintf("the listener gave reason %d", uint8(r))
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
