// Package rnet is package net's Dial and Listen over RDMA and shared memory.
//
// Moving a program over takes one letter:
//
//	ln, err := rnet.Listen("tcp", ":8080") // was net.Listen
//	tr := &http.Transport{DialContext: rnet.DialContext}
//
// # Networks
//
// The networks "tcp", "tcp4" and "tcp6" give the best transport that both ends
// have: shared memory within a host, then RDMA, then kernel TCP. Either end may
// be a plain TCP program. [TransportOf] tells which was chosen, and
// [FallbackReason] why it was not a faster one.
//
// The networks "rdma", "rdma4" and "rdma6" need an adapter (InfiniBand, RoCE or
// iWARP), and "shm" needs a peer on the same host. Both ends name the same one.
// Their traffic does not pass the host's packet filter: restrict the peers with
// [ListenConfig.Admit].
//
// Every other network goes to package net unchanged.
//
// Addresses are written as for TCP, and are returned as *net.TCPAddr. Errors,
// deadlines and closing follow *net.TCPConn. Close a connection before the
// program exits: unlike the kernel, shm and RDMA send nothing afterwards.
//
// # Environment
//
//	RNET_TRANSPORTS    the transports allowed, such as "rdma,tcp"
//	RNET_SHM_USERS     other users whose processes may be shm peers, by name or id
//	RNET_MEMORY_LIMIT  the most memory to register with adapters, such as "256M"
//	RNET_UNREAD_LIMIT  the most unread bytes to hold on shm, and as many on RDMA
//
// The last three are read once. A malformed value fails the calls that may use
// the transport which it is for, so RNET_TRANSPORTS=tcp always gives kernel TCP.
// docs/settings.md has the spellings.
package rnet
