// Package tcpinfo takes a program's bytes from the kernel's account of a TCP socket.
package tcpinfo

// Traffic is the bytes that have been written to a socket, and those that have arrived.
type Traffic struct{ Written, Arrived uint64 }
