// Package shm is a software verbs device between two processes of one Linux
// host. It needs no hardware, library or privilege.
//
// A dialing provider and a listening one share one link, which is an [ibv.Device] at
// each end and carries their connections to every port. A send copies straight into the
// peer's next receive, and makes a system call only if the peer sleeps.
//
// A device has one CQ and one SRQ at a time, and no one-sided operations. The
// peer can rewrite receive buffers at any moment, so read each value in them
// once. docs/shm.md gives the layout, the rendezvous and the limits.
//
// # Files
//
//   - Finding the peer: provider dials and listener listens. binding holds a
//     listener's socket name, route and local choose the addresses, and ports and
//     ephemeral the source port. spare is the listeners' last descriptor.
//   - Sharing a link: in the introduction a listener joins a link that its dialer has.
//     peers is the dialer's record of links, and site the listeners'.
//   - Other network namespaces: venue listens and dials at a socket that the caller gives.
//   - Making a link: rendezvous and hello exchange descriptors over a socket,
//     with a peer that users allows.
//   - A link: link is its life, layout its shared words, region and commit its
//     mappings and events its calls to handlers. errand runs its work.
//   - Wakeups: doorbell rings, hear reads the rings from the socket, cqbell
//     waits for them, and wire carries those of a busy link.
//   - What a link holds: sweep measures it, trim gives pages back, and wide maps
//     more of an arena.
//   - Connections: endpoint, whose messages control carries.
//   - Data: qp, send, receive, cq and memory. rnr holds sends that found no receive.
package shm

import "github.com/rsock-go/rnet/ibv"

// Config tunes a [Provider]. The zero value works.
type Config struct {
	// Users are the user ids, besides this process's own, that may be at the
	// other end of a link.
	Users []int
	// ReceiveMemory is how many bytes of each link can receive at this end. Both ends
	// spend as much address space on it. Zero means the most, which is 256 MiB.
	ReceiveMemory int
	// SpareReceiveMemory is how much more a link of over two connections may use. It takes
	// address space only then. An AllocMR that needs it fails until the peer has mapped it.
	SpareReceiveMemory int
}

var _ ibv.Provider = (*Provider)(nil)
