// Package negotiate chooses between shm, RDMA and kernel TCP.
//
// [Dial] and [Listen] work on a [Host]. On the networks rdma and shm they call
// one stream stack. On network tcp they run the negotiation that
// docs/transports.md specifies, in which the TCP connection decides who the
// peer is and a faster transport may then take its place.
package negotiate
