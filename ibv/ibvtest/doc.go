// Package ibvtest is a simulated RDMA fabric as strict as the strictest
// adapter, and the suite that every [ibv.Provider] passes.
//
//	fabric := ibvtest.NewFabric(t, ibvtest.Config{})
//	client := fabric.Host(netip.MustParseAddr("10.0.0.1"))
//	server := fabric.Host(netip.MustParseAddr("10.0.0.2"))
//
// Each [Host] is an [ibv.Provider] with every optional interface but
// [ibv.PublishingQP]. A fabric opens no socket, and works inside a
// testing/synctest bubble or outside one.
// [Personalities] makes it behave as particular adapters do.
//
// # Violations
//
// These fail the test, and return an error where there is a caller to take it.
// A refused call has no effect.
//
//   - A send that finds no receive, with RNR retry 0 or on iWARP.
//   - A full send or receive queue. A slot is free only when its completion,
//     or a later one of its queue, has been polled.
//   - A CQ overrun.
//   - A buffer that is empty, outside the region of its key, or without the
//     access it needs; too long a list; too large an inline message.
//   - A send buffer changed, or a region closed, before its slot is free.
//   - A send before the connection allows one, or an operation that the device
//     or the connection does not have.
//   - An iWARP request to a port that a plain TCP server holds.
//   - Objects closed in the wrong order, used after Close, or left open when
//     the test ends.
//   - Two goroutines at once polling or waiting on a CQ, or posting to a queue.
//
// # What adapters do, and so the fabric does
//
// Closing a QP erases its unpolled completions, and its number is the next to
// be used. A failed completion has garbage in Op, Len and Immediate. Arming is
// good for one new completion, and does nothing until a Wait has taken the last
// notification. An SRQ is never flushed. Disconnect flushes the local QP only,
// and a flush completes unsignaled sends too. Private data arrives padded with
// zeros, except on iWARP. There the peer's Disconnect flushes the QP too, ahead
// of the event, and a failed QP refuses posts.
//
// With [Config.MaxDelay], a buffer is read some time after its post, data can
// precede EventEstablished, EventDisconnected can precede the last send
// completion, a completion can land between Poll and Arm, and Wait can return
// for no reason.
//
// # Files
//
//   - The network: fabric, host and device, as config and personality describe
//     them. schedule has the delays, faults the failures and rings the pinned memory.
//   - Connections: route, listener, endpoint, handshake, tcpports and manual.
//   - A request goes through post, transmit and deliver, into receive and cq.
//   - The files named suite hold [RunSuite], which uses only package ibv's interfaces.
package ibvtest
