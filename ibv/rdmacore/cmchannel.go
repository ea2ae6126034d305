//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"bytes"
	"errors"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A cmEvent is a copy of an event that has been acknowledged already.
type cmEvent struct {
	kind, status int32
	data         []byte
	// The depths that a request allows this end.
	responderDepth, initiatorDepth uint8
	// request is the new id of a connection request, for the handler to close.
	request *cmID
}

// A cmChannel carries the events of all ids, and is open while there are any.
//
// No id has a QP attached. So fetching an event never touches a QP that another
// goroutine may be destroying, and the loop never waits for an adapter.
type cmChannel struct {
	raw  *abi.EventChannel
	file pollfile.File
	// ids is keyed by tokens, which unlike addresses are never used twice.
	ids map[uint64]*cmID
}

// cm guards the present channel and every channel's ids.
var cm struct {
	sync.Mutex
	channel   *cmChannel
	lastToken uint64
}

func openChannel() (*cmChannel, error) {
	handle, err := lib.createEventChannel.create()
	if errors.Is(err, syscall.ENODEV) {
		return nil, errNoDriver()
	} else if err != nil {
		return nil, explainOpen(err)
	}
	c := &cmChannel{raw: at[abi.EventChannel](handle), ids: map[uint64]*cmID{}}
	if c.file, err = newPollFile(c.raw.FD, "RDMA connection events"); err != nil {
		lib.destroyEventChannel.call(handle)
		return nil, err
	}
	go c.readEvents()
	return c, nil
}

// register makes an id known to the channel, which it opens if need be.
// The caller holds cmContexts.calls, which comes before cm.
func register(id *cmID) error {
	cm.Lock()
	defer cm.Unlock()
	if cm.channel == nil {
		c, err := openChannel()
		if err != nil {
			return err
		}
		cm.channel = c
	}
	cm.channel.add(id)
	return nil
}

// add needs cm locked.
func (c *cmChannel) add(id *cmID) {
	cm.lastToken++
	id.channel, id.token = c, cm.lastToken
	c.ids[id.token] = id
}

// remove closes the channel after its last id. The loop must not call it.
func (c *cmChannel) remove(id *cmID) {
	cm.Lock()
	delete(c.ids, id.token)
	last := len(c.ids) == 0
	if last {
		cm.channel = nil
	}
	cm.Unlock()
	if last {
		_ = c.file.Close()
		lib.destroyEventChannel.call(addrOf(c.raw))
	}
}

// fetchPause follows a failure to fetch, for want of memory or on a thread that
// the kernel refuses.
const fetchPause = 10 * time.Millisecond

func (c *cmChannel) readEvents() {
	var (
		target *cmID
		event  cmEvent
		err    error
	)
	fetch := func(uintptr) bool {
		target, event, err = c.fetch()
		// After a change of user no thread may ever succeed, so only a new event is
		// worth another try.
		return err == nil || !errors.Is(err, syscall.EAGAIN) && !changedIDs()
	}
	for c.file.Raw.Read(fetch) == nil {
		if err != nil {
			time.Sleep(fetchPause)
		} else if target != nil {
			target.deliver(event)
		} else if event.request != nil {
			refuseLater(event.request)
		}
	}
}

// fetch takes one event and acknowledges it. Until then rdma_destroy_id waits,
// on the listener for a request, so the target is still among the ids, unless
// the kernel refused to destroy it.
func (c *cmChannel) fetch() (*cmID, cmEvent, error) {
	var raw *abi.CMEvent
	cmContexts.calls.RLock()
	defer cmContexts.calls.RUnlock()
	if err := lib.getEvent.run(addrOf(c.raw), uintptr(unsafe.Pointer(&raw))); err != nil {
		return nil, cmEvent{}, err
	}
	defer lib.ackEvent.call(addrOf(raw))
	cmContexts.track(raw.ID.Verbs)
	event := cmEvent{
		kind: raw.Type, status: raw.Status,
		responderDepth: raw.Param.ResponderDepth, initiatorDepth: raw.Param.InitiatorDepth,
	}
	if raw.Param.Data != nil {
		event.data = bytes.Clone(unsafe.Slice(raw.Param.Data, raw.Param.DataLen))
	}
	cm.Lock()
	defer cm.Unlock()
	if raw.Type != abi.RDMA_CM_EVENT_CONNECT_REQUEST {
		return c.ids[raw.ID.Token], event, nil
	}
	event.request = &cmID{raw: raw.ID}
	c.add(event.request)
	raw.ID.Token = event.request.token
	return c.ids[raw.Listener.Token], event, nil
}
