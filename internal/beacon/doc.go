// Package beacon shows a process's connections to rnet conns, and has both sides of
// each format.
//
// All of it is reached through /proc/PID, so the kernel decides who may look, by the
// rule of ss -p. No name exists that a stranger could call or take, and namespaces are
// no obstacle.
//
//   - A [Mark] on a TCP socket says that rnet made it, and why it has no path.
//   - A note in /proc/PID/maps has the words of such a reason.
//   - A [Beacon] answers for the connections whose state only the process knows.
//
// The first two hold no descriptor or goroutine. They must not: nothing tells rnet that
// a *net.TCPConn has been closed. They can also be read while the process is stopped.
package beacon

// version is that of all three formats. What a reader may ignore needs no new one.
const version = 1
