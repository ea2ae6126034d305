// Package credits is the arithmetic of the stream's flow control, free of I/O,
// clocks and goroutines.
//
// A [Counter] counts messages: a credit stands for a receive buffer that the
// peer has posted. A [SendWindow] and a [RecvWindow] count bytes that the
// peer's application has room for. A [Share] keeps a sender to fewer credits
// than it was offered.
package credits

import (
	"fmt"
	"sync/atomic"
)

// Min and Max bound the credits that an end may offer.
const (
	Min = 4
	Max = 1<<16 - 1
)

// reserved credits are kept from data: one for FIN, one to return credits.
const reserved = 2

// Purpose is what a message is sent for, which decides how far into the last
// credits it may reach.
type Purpose uint8

const (
	// Data, and any other message that can wait, leaves two credits.
	Data Purpose = iota
	// Fin may take the last but one, and the last if it also returns credits.
	Fin
	// Return is a message sent only because credits are owed. It is allowed
	// once half of them are, or about half of the peer's [Share], and may take the
	// very last: its credits then let the peer answer.
	Return
)

// A Counter holds one end's send credits and the credits that it owes its
// peer, in one atomic word. After Init it is safe for concurrent use, unless Guarded.
type Counter struct {
	word uint32 // send credits in the high half, owed in the low
	// Guarded promises that calls never overlap, which makes them cheaper.
	Guarded     bool
	ours, peers int
	// returnAt is how many owed credits call for a Return, and withheld how many
	// of the peer's lie outside this end's share.
	returnAt, withheld atomic.Uint32
}

func pack(send, owed int) uint32 { return uint32(send)<<16 | uint32(owed) }

func unpack(word uint32) (send, owed int) { return int(word >> 16), int(word & Max) }

// Init sets the number of receives that each end offered, from Min to Max.
func (c *Counter) Init(ours, peers int) {
	c.ours, c.peers = ours, peers
	atomic.StoreUint32(&c.word, pack(peers, 0))
	c.returnAt.Store(uint32(ours / 2))
	c.withheld.Store(0)
}

func (c *Counter) replace(old, word uint32) bool {
	if c.Guarded {
		c.word = word
		return true
	}
	return atomic.CompareAndSwapUint32(&c.word, old, word)
}

// Load returns the send credits in hand and the credits owed to the peer.
func (c *Counter) Load() (send, owed int) { return unpack(atomic.LoadUint32(&c.word)) }

// Spare is how many Data messages may be sent within the share.
func (c *Counter) Spare() int {
	send, _ := c.Load()
	return max(send-max(reserved, int(c.withheld.Load())), 0)
}

// Allows reports whether Spend would succeed.
func (c *Counter) Allows(p Purpose) bool {
	send, owed := c.Load()
	return c.allows(p, send, owed)
}

func (c *Counter) allows(p Purpose, send, owed int) bool {
	switch p {
	case Data:
		return send > reserved
	case Fin:
		return send > 1 || send == 1 && owed > 0
	default:
		// That is at least two, so a Return never calls for another.
		return send > 0 && owed >= int(c.returnAt.Load())
	}
}

// Spend takes a send credit, and with it every owed credit, which the message
// must carry to the peer.
func (c *Counter) Spend(p Purpose) (returned int, ok bool) {
	for {
		word := atomic.LoadUint32(&c.word)
		send, owed := unpack(word)
		if !c.allows(p, send, owed) {
			return 0, false
		}
		if c.replace(word, pack(send-1, 0)) {
			return owed, true
		}
	}
}

// Received accounts for one message that carried granted credits. Its receive
// must be posted again before the next Spend returns it to the peer.
func (c *Counter) Received(granted int) error {
	for {
		word := atomic.LoadUint32(&c.word)
		send, owed := unpack(word)
		if send+granted > c.peers {
			return &limitError{"credits granted", uint64(send + granted), uint64(c.peers)}
		}
		if owed+1 > c.ours {
			return &limitError{"messages in flight", uint64(owed + 1), uint64(c.ours)}
		}
		if c.replace(word, pack(send+granted, owed+1)) {
			return nil
		}
	}
}

// A limitError is a peer's step past a limit of flow control.
type limitError struct {
	what          string
	amount, limit uint64
}

func (e *limitError) Error() string {
	return fmt.Sprintf("%s: %d, over the limit of %d", e.what, e.amount, e.limit)
}
