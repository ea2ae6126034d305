// Package negotiate chooses between shm, RDMA and kernel TCP.
//
// [Dial] and [Listen] work on a [Host]. On the networks rdma and shm they call
// one stream stack. On network tcp they run the negotiation that
// docs/transports.md specifies, in which the TCP connection decides who the
// peer is and a faster transport may then take its place.
//
// The dialer makes an offer: it opens a stream on shm or RDMA whose tag names
// the TCP connection to come. The listener answers with a proof on that TCP
// connection. The dialer's side of this is an attempt (attempt*.go), the
// listener's a negotiation (negotiation.go), and wire.go has the formats.
package negotiate
