//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"maps"
	"slices"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

func (d *device) Subscribe(handler func(ibv.Event)) (cancel func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err() != nil {
		go emit(handler, d.death)
	} else {
		d.subscribers[&handler] = struct{}{}
	}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.subscribers, &handler)
	}
}

func emit(handler func(ibv.Event), event ibv.Event) {
	if handler != nil {
		handler(event)
	}
}

func endsDevice(event ibv.Event) bool {
	return event.Type == ibv.EventDeviceFatal || event.Type == ibv.EventDeviceRemoved
}

// publish tells the subscribers, and of the device's end the queues too. Nothing
// follows that.
func (d *device) publish(event ibv.Event) {
	d.mu.Lock()
	if d.err() != nil {
		d.mu.Unlock()
		return
	}
	var queues []func(int32)
	if endsDevice(event) {
		d.death, queues = event, slices.Collect(maps.Values(d.queues))
		close(d.dead)
	}
	subscribers := slices.Collect(maps.Keys(d.subscribers))
	d.mu.Unlock()
	for _, handler := range subscribers {
		emit(*handler, event)
	}
	for _, onEvent := range queues {
		onEvent(abi.IBV_EVENT_DEVICE_FATAL)
	}
}

func (d *device) removed() { d.publish(ibv.Event{Type: ibv.EventDeviceRemoved}) }

// err is nil until the device fails or is removed.
func (d *device) err() error {
	select {
	case <-d.dead:
		return &ibv.EventError{Event: d.death}
	default:
		return nil
	}
}

// setQueueHandler sends a queue's events to onEvent, or nowhere, and returns where they
// went before.
func (d *device) setQueueHandler(handle uintptr, onEvent func(int32)) func(int32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	previous := d.queues[handle]
	if onEvent == nil {
		delete(d.queues, handle)
	} else {
		d.queues[handle] = onEvent
	}
	return previous
}

// readEvents runs until the device is closed or hangs up. It outlasts a fatal
// event, since destroying a queue waits for its events to be acknowledged.
func (d *device) readEvents() {
	var (
		event   abi.AsyncEvent
		onEvent func(int32)
		failure error
	)
	fetch := func(uintptr) bool {
		event = abi.AsyncEvent{}
		failure = lib.getAsyncEvent.run(addrOf(d.context), uintptr(unsafe.Pointer(&event)))
		if failure != nil {
			return !errors.Is(failure, syscall.EAGAIN)
		}
		// Until the acknowledgement, the address cannot pass to another queue.
		d.mu.Lock()
		onEvent = d.queues[event.Element]
		d.mu.Unlock()
		lib.ackAsyncEvent.call(uintptr(unsafe.Pointer(&event)))
		return true
	}
	for d.async.Raw.Read(fetch) == nil && failure == nil {
		switch port := int(int32(event.Element)); {
		case event.Type == abi.IBV_EVENT_PORT_ACTIVE:
			d.publish(ibv.Event{Type: ibv.EventPortUp, Port: port})
		case event.Type == abi.IBV_EVENT_PORT_ERR:
			d.publish(ibv.Event{Type: ibv.EventPortDown, Port: port})
		case event.Type == abi.IBV_EVENT_DEVICE_FATAL && d.sysfsEntry.gone():
			d.removed()
		case event.Type == abi.IBV_EVENT_DEVICE_FATAL:
			d.publish(ibv.Event{Type: ibv.EventDeviceFatal})
		case onEvent != nil:
			onEvent(event.Type)
		}
	}
	if d.refs.Load() > 0 {
		d.removed()
	}
}
