// Package rnet is package net's Dial and Listen over RDMA and shared memory.
//
// Moving a program over takes one letter:
//
//	ln, err := rnet.Listen("tcp", ":8080") // was net.Listen
//	tr := &http.Transport{DialContext: rnet.DialContext}
//
// # Networks
//
// The networks "tcp", "tcp4" and "tcp6" give a kernel TCP connection with the best
// path that both ends have: shared memory within a host, or else RDMA. When the
// path fails or falls silent the connection moves to TCP, with no error and no lost
// byte, and it moves back when a path works. Either end may be a plain TCP program.
// [TransportOf] names the path, and [FallbackReason] says why there is none.
//
// The networks "rdma", "rdma4" and "rdma6" need an adapter (InfiniBand, RoCE or
// iWARP), and "shm" needs a peer on the same host. Both ends name the same one.
// They give a bare path, which has no TCP connection to go on over. Their traffic
// does not pass the host's packet filter: restrict the peers with
// [ListenConfig.Admit].
//
// Every other network goes to package net unchanged.
//
// Addresses are written as for TCP, and are returned as *net.TCPAddr. Errors,
// deadlines and closing follow *net.TCPConn. Close a connection before the
// program exits. Otherwise, on RDMA and on a bare path, the peer may get
// ECONNRESET in place of the last bytes and EOF.
//
// # Environment
//
//	RNET_TRANSPORTS    the transports allowed, such as "rdma,tcp"
//	RNET_SHM_DIR       a folder through which containers on one host reach each other by shm
//	RNET_SHM_USERS     other users whose processes may be shm peers, by name or id
//	RNET_MEMORY_LIMIT  the most memory to register with adapters, such as "256M"
//	RNET_UNREAD_LIMIT  the most unread bytes to hold on shm, and as many on RDMA
//	RNET_DEVICE        the adapter to use where no Device is set, such as "mlx5_0:1"
//	RNET_FABRIC        the map to use where no FabricAddr is set, such as "10.0.0.0/24=192.168.5.0/24"
//	RNET_LOG           "info" or "warn", to log to standard error until SetLogger is called
//
// All but the first are read once. A malformed value fails the calls that may use
// the transport which it is for, so RNET_TRANSPORTS=tcp always gives kernel TCP.
// docs/settings.md has the spellings.
package rnet
