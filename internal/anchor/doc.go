// Package anchor is the connection of network tcp: a kernel TCP connection, its
// anchor, and at most one path on shm or RDMA that works. The connection goes on
// over the anchor whenever the path cannot serve it.
//
// Package rules decides which carrier takes each byte. This package carries the
// decisions out: send.go and write.go for one direction, receive.go and read.go
// for the other. path.go follows the path's health, and close.go ends it all: it
// waits in closewait.go, and lets go of the carriers in teardown.go.
// While the path serves, a Read or a Write goes straight to its stream.
//
// A program may also want the descriptor. detach.go and reclaim.go give it away,
// with the help of the peer's hold.go. exposure.go counts what the program does
// there, and rawread.go and rawwrite.go show it the stream on a stand-in.
//
// An idle connection has no goroutine and no timer. One watcher for the process
// reports the anchors' events. Whoever made the connection finds it a new path.
//
// Lock order: Conn.readers or Conn.writers, Conn.mu, a stream's lock, Group.mu.
package anchor
