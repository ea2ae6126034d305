package rsock

import (
	"math"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/rsock/credits"
)

// shortSlab is the registered memory of a connection that cannot send inline.
const shortSlab = 4 << 10

// shortMemory is where short messages are built. They never wait for the pool,
// so control messages can always go.
type shortMemory struct {
	// inline is copied by the post. It goes as one gather entry, since some
	// adapters drop the others.
	inline [deepInline]byte
	// slab, where the device has no inline room, is cut into places of size bytes
	// that are used in turn. There is one more than the send queue has slots.
	slab       *buffer
	size, next int
}

// open picks the memory for a QP, and returns the most data in a short message.
func (m *shortMemory) open(d *device, qp ibv.QP, queue sendQueue) (int, error) {
	if inline := min(qp.MaxInline(), queue.inline); inline > wire.HeaderSize {
		return inline - wire.HeaderSize, nil
	}
	var one [1]*buffer
	if _, err := d.slabs.get(one[:0], 1, math.MaxInt); err != nil {
		return 0, err
	}
	m.slab, m.size = one[0], shortSlab/(queue.depth+1)
	return m.size - wire.HeaderSize, nil
}

func (m *shortMemory) close(d *device) {
	if m.slab != nil {
		d.slabs.put(m.slab)
		d.sweeper.start()
		m.slab = nil
	}
}

// place is the memory for the next short message, with length bytes of data.
func (m *shortMemory) place(length int) []byte {
	if m.slab == nil {
		return m.inline[:wire.HeaderSize+length]
	}
	return m.slab.Buf[m.next:][:wire.HeaderSize+length]
}

// postShort posts the message in the present place.
func (c *stream) postShort(message []byte, slot sendSlot) {
	m, flags := &c.short, ibv.SendInline
	c.lists[0] = ibv.SGE{Buf: message}
	if m.slab != nil {
		c.lists[0].Key, flags = m.slab.Key, 0
		if m.next += m.size; m.next+m.size > shortSlab {
			m.next = 0
		}
	}
	c.enqueue(ibv.OpSend, flags, c.lists[:1], slot)
	c.post()
}

// sendControl puts a probe first if the message may have to wait for a shared
// receive, so that the data before it is confirmed regardless.
func (c *stream) sendControl(kind wire.Type, purpose credits.Purpose, signaled bool) {
	if c.device.shared != nil && c.unsignaled > 0 && c.unconfirmed() && !c.slots.Low(probeReserve) {
		c.enqueue(ibv.OpProbe, 0, nil, sendSlot{signaled: true})
	}
	message := c.short.place(0)
	c.putHeader(message, kind, purpose, 0)
	c.postShort(message, sendSlot{signaled: signaled})
}

// sendShort posts at most maxShort bytes, unless their memory faults.
func (c *stream) sendShort(data []byte) (ok bool) {
	if c.device.attr.CopiesOnPost && c.short.slab == nil {
		return c.sendUncopied(data)
	}
	message := c.short.place(len(data))
	if _, ok = guarded.Copy(message[wire.HeaderSize:], data); ok {
		c.sendWindow.Spend(len(data))
		c.putHeader(message, wire.Data, credits.Data, len(data))
		c.postShort(message, sendSlot{signaled: c.delay, data: true})
	}
	return ok
}

// sendUncopied posts data straight from the caller's memory. Only the device
// can tell whether that faults, so the header is committed afterwards.
func (c *stream) sendUncopied(data []byte) (ok bool) {
	room, unsignaled := c.sendWindow, c.unsignaled
	c.sendWindow.Spend(len(data))
	header := c.short.place(0)
	window := c.draftHeader(header, wire.Data, len(data))
	c.lists[0].Buf, c.lists[1].Buf = header, data
	c.enqueue(ibv.OpSend, ibv.SendInline, c.lists[:2], sendSlot{data: true})
	posted, err := c.qp.PostSend(c.chain[:1])
	c.lists[1].Buf = nil
	if err == syscall.EFAULT { //nolint:errorlint // the contract has it bare
		slot, _ := c.slots.Undo()
		c.retire(slot)
		c.sendWindow, c.unsignaled, c.chained = room, unsignaled, 0
		return false
	}
	c.commitHeader(wire.Data, credits.Data, len(data), window)
	c.endPost(posted, err)
	return true
}
