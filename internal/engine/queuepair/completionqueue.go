package queuepair

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/progress"
)

// A completionQueue is one of a device's CQs. As its poller's owner, it has the
// receives replaced that each batch has used.
type completionQueue struct {
	*progress.Poller
	cq     ibv.CQ
	device *device
	batch  buffers.Batch
	// free is the entries not yet reserved. Guarded by device.mu.
	free int
}

func newCompletionQueue(d *device, vector, free int) (*completionQueue, error) {
	if err := d.pinned.Pin(d.size.CQBytes()); err != nil {
		return nil, err
	}
	cq, err := d.dev.CreateCQ(ibv.CQConfig{Entries: d.size.CQEntries, Vector: vector, OnEvent: d.onEvent})
	if err != nil {
		d.pinned.Give(d.size.CQBytes())
		return nil, err
	}
	c := &completionQueue{cq: cq, device: d, free: free}
	c.Poller = progress.NewPoller(cq, c)
	return c, nil
}

func (c *completionQueue) close() {
	c.Close()
	c.device.pinned.Give(c.device.size.CQBytes())
}

func (c *completionQueue) catchUp() {
	size := &c.device.size
	c.CatchUp(c.device.countQueuePairs()*(size.Deep.Depth+size.Credits) + size.MaxSRQDepth)
}

func (c *completionQueue) Polled(batch []ibv.Completion, wasEmpty bool) {
	if wasEmpty {
		c.batch.Drained()
	}
	receives := 0
	for i := range batch {
		if !isSend(&batch[i]) {
			receives++
		}
	}
	if receives > 0 {
		c.replenish(receives)
	}
}

func (c *completionQueue) Dispatched() { c.replenish(0) }

func (c *completionQueue) replenish(receives int) {
	if err := c.device.pools.Receives.Replenish(&c.batch, receives); err != nil {
		go c.device.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventSRQError, Cause: err}})
	}
}

func (c *completionQueue) Unclaimed(run []ibv.Completion) {
	for i := range run {
		switch wc := &run[i]; {
		case isSend(wc):
		case wc.QP == 0 && wc.Status == ibv.StatusFlushed && c.device.attr.MaxReceiveMemory > 0:
			c.device.pools.Recv.Retire(wc.ID)
		default:
			c.device.pools.Receives.Discard(&c.batch, wc.ID)
		}
	}
}

func (c *completionQueue) Failed(err error) {
	go c.device.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError, Cause: err}})
}
