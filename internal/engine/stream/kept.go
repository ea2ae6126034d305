package stream

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
)

// shareThreshold is the payload from which a copy costs more than keeping its
// send buffer until the acknowledgement.
const shareThreshold = 4 << 10

// kept is the last bytes that a tied stream has sent, until the peer has them. A
// completion does not show that. The return of the message's credit does, and so
// does a device that has published it.
type kept struct {
	// offset is the connection's, after the last byte that was posted.
	offset    uint64
	publisher ibv.PublishingQP
	pool      *buffers.SendPool

	bytes  inbox
	size   int
	memory buffers.Budget
	// messages[oldest:] are those that the bytes went in.
	messages []keptMessage
	oldest   int
}

type keptMessage struct {
	// place is among all the messages sent, counted from 1.
	place uint64
	size  int
}

func newKept(qp *queuepair.QueuePair) *kept {
	k := &kept{publisher: qp.Publisher(), pool: &qp.Pools().Send}
	k.bytes.memory = &k.memory
	return k
}

func (k *kept) holds() bool { return k.size > 0 }

func (k *kept) awaitsPublishing() bool { return k.size > 0 && k.publisher != nil }

// addShort follows the post of a short message. open says that the QP still is.
func (k *kept) addShort(data []byte, place uint64, open bool) {
	if k.size == 0 && k.publisher != nil && open && k.publisher.Published() {
		k.offset += uint64(len(data))
		return
	}
	k.add(data, nil, place)
}

// add keeps data, in b if that is not nil and the pool can spare it.
func (k *kept) add(data []byte, b *buffers.Buffer, place uint64) {
	if b != nil && len(data) >= shareThreshold && k.pool.Share(b) {
		*k.bytes.push() = piece{data: data, buffer: b}
	} else {
		k.bytes.add(data, k.size)
	}
	if len(k.messages) == cap(k.messages) && k.oldest > len(k.messages)/2 {
		k.messages, k.oldest = k.messages[:copy(k.messages, k.messages[k.oldest:])], 0
	}
	k.messages = append(k.messages, keptMessage{place, len(data)})
	k.size += len(data)
	k.offset += uint64(len(data))
}

// trim drops the messages up to answered, or all if they are published.
func (k *kept) trim(answered uint64, open bool) {
	all, n := k.awaitsPublishing() && open && k.publisher.Published(), 0
	for ; k.oldest < len(k.messages) && (all || k.messages[k.oldest].place <= answered); k.oldest++ {
		n += k.messages[k.oldest].size
	}
	if k.oldest == len(k.messages) {
		k.messages, k.oldest = k.messages[:0], 0
	}
	k.drop(n)
}

func (k *kept) drop(n int) {
	for k.size -= n; n > 0; {
		first := k.bytes.first()
		if n < len(first.data) {
			first.data = first.data[n:]
			return
		}
		n -= len(first.data)
		if p := k.bytes.pop(); p.buffer != nil {
			k.pool.Unshare(p.buffer)
		} else {
			k.bytes.freeBlock(p.block)
		}
	}
}

// takeAll returns a copy of the bytes, and keeps them no longer.
func (k *kept) takeAll() []byte {
	all := make([]byte, 0, k.size)
	for _, p := range k.bytes.pieces[k.bytes.head:] {
		all = append(all, p.data...)
	}
	k.drop(k.size)
	k.messages, k.oldest = nil, 0
	return all
}

// spill moves the bytes out of the device's memory.
func (k *kept) spill() { k.bytes.spill(k.size, k.pool.Unshare) }
