// Package negotiate finds connections their paths on shm or RDMA.
//
// [Dial] and [Listen] work on a [Host]. On the networks rdma and shm they call
// one stream stack. On network tcp they run the negotiation that docs/anchor.md
// specifies, in which the TCP connection decides who the peer is:
//
//  1. The dialer offers a stream, to learn whether rnet is listening (attempt*.go).
//  2. If so, it marks its TCP connection (mark.go).
//  3. The listener greets a marked connection with a secret (offers.go, members.go).
//  4. Each end proves on the stream that it has the secret (join.go).
//
// Where several processes may accept (shared*.go, attempt_shared.go), the offer is
// refused, and the path joins at the door of the one that greets.
//
// The dialer's keeper (keeper.go, race.go, pairs.go) joins later paths with the same
// secret, at the listener's door (door.go). wire.go has the formats.
package negotiate
