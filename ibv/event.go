package ibv

import (
	"fmt"
	"syscall"
)

// An Event is something that happened outside any request.
type Event struct {
	Type EventType
	// Port is set for EventPortUp and EventPortDown.
	Port int
	// Status is the provider's own code for the cause, or zero.
	Status int
	// Cause says more where the provider knows it, or is nil.
	Cause error
}

// EventType is the kind of an [Event].
type EventType uint8

// Events of a connection, of a queue and of a device.
const (
	EventEstablished EventType = iota + 1
	EventDisconnected
	EventRejected
	EventUnreachable
	EventConnectError
	EventAddrChange

	EventQPError
	EventCQError
	EventSRQError
	EventSRQLimit

	EventPortUp
	EventPortDown
	EventDeviceFatal
	EventDeviceRemoved
)

var eventMeanings = map[EventType]meaning{
	EventEstablished:   {"established", syscall.ECONNABORTED},
	EventDisconnected:  {"disconnected", syscall.ECONNRESET},
	EventRejected:      {"rejected", syscall.ECONNRESET},
	EventUnreachable:   {"peer unreachable", syscall.EHOSTUNREACH},
	EventConnectError:  {"connection set-up failed", syscall.ECONNRESET},
	EventAddrChange:    {"address moved to another device", syscall.ENETRESET},
	EventQPError:       {"queue pair error", syscall.ECONNRESET},
	EventCQError:       {"completion queue error", syscall.ECONNABORTED},
	EventSRQError:      {"shared receive queue error", syscall.ECONNABORTED},
	EventSRQLimit:      {"shared receive queue low", syscall.ENOBUFS},
	EventPortUp:        {"port up", syscall.ECONNABORTED},
	EventPortDown:      {"port down", syscall.ENETDOWN},
	EventDeviceFatal:   {"device failed", syscall.ENETDOWN},
	EventDeviceRemoved: {"device removed", syscall.ENETDOWN},
}

func (t EventType) meaning() meaning { return meaningOf(t, eventMeanings, "event") }

func (t EventType) String() string { return t.meaning().name }

// An EventError is an event that ended a connection or an attempt at one. It
// matches an errno as a [StatusError] does, and its Cause.
type EventError struct {
	Event
}

func (e *EventError) Error() string {
	m := e.Type.meaning()
	switch {
	case e.Cause != nil:
		return fmt.Sprintf("%v (%s: %v)", m.errno, m.name, e.Cause)
	case e.Status != 0:
		return fmt.Sprintf("%v (%s, status %d)", m.errno, m.name, e.Status)
	}
	return fmt.Sprintf("%v (%s)", m.errno, m.name)
}

func (e *EventError) Unwrap() []error {
	if e.Cause != nil {
		return []error{e.Type.meaning().errno, e.Cause}
	}
	return []error{e.Type.meaning().errno}
}
