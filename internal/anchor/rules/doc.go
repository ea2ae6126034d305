// Package rules decides which carrier takes each byte of a connection of network
// tcp. It is free of I/O, clocks and goroutines, and its tests search every
// state that a [Sender] and a [Receiver] can reach.
//
// A direction is one sequence of offsets, and has two carriers. The anchor, a
// kernel TCP connection, carries runs of plain bytes. The first run starts at
// offset 0. A path carries the bytes that follow the offset of its last seek.
// The receiver takes the next offset from whichever has it, and drops the rest.
//
// Before the first byte that it keeps off the anchor, the sender proposes a
// [Cut] on the path. If that byte is acknowledged the cut is agreed, and the
// anchor's next run starts with the cut's marker and an offset. If not, the old
// run goes on. The marker differs from that byte, so the receiver can tell
// which happened though the sender never learned whether it had heard.
//
// A FIN on the anchor is always the true end. The sender holds it back while
// any byte is neither acknowledged nor on the anchor, and for that time has the
// kernel reset the anchor should the process exit.
//
// docs/anchor.md is the specification.
package rules

// HeaderSize is the length of what starts a later run: a marker and an offset.
const HeaderSize = 1 + offsetSize

const offsetSize = 8

// A Cut says that the anchor's run may end once Position bytes have been written
// to the anchor, headers included. It does if the next byte is Marker.
type Cut struct {
	Position uint64
	Marker   byte
}
