package ibv

import (
	"errors"
	"time"
)

// ErrUnawaited is in the error of a dial for which [Optional.OnShortage] has reported false.
var ErrUnawaited = errors.New("the listener has too many connections that wait")

// Optional marks a dial or a listener whose program can do without its connections.
// If both ends are so marked, a [SheddingProvider] makes a new device for them only
// within rnet's share of the process's limits. Otherwise the dial fails with a
// [LimitError]. Other providers ignore it. Either function may be nil.
type Optional struct {
	// MakeRoom sheds an idle device, and reports whether there was one. A dial that has it
	// is urgent, and only an urgent dial has it called, at whichever end lacks room.
	MakeRoom func() bool
	// OnShortage tells a listener that a limit at either end has stopped a dial before
	// its request. It comes before the dialer hears, and must not block. It reports whether
	// the listener will be prompt with a connection that the dialer makes in another way.
	OnShortage func(why error) (awaited bool)
}

// A SheddingProvider is a [Provider] that has a device for each peer, and can give one up.
type SheddingProvider interface {
	// SheddableDevices lists those that hold a descriptor, and that no connection needs.
	SheddableDevices() []SheddableDevice
	// Economize gives up the descriptors that it holds only for speed, or for dials to
	// an [Optional] listener that have no device yet.
	Economize()
}

// A SheddableDevice is a [Device] of a [SheddingProvider]. Its methods need no reference.
type SheddableDevice interface {
	// Made is when the device was begun.
	Made() time.Time
	// Memory is the bytes that it had when it last counted.
	Memory() int64
	// Shed ends the device and closes its descriptors, unless a connection needs it. Published
	// messages still arrive at both ends. released is closed once its memory has gone too, and is
	// nil if the device stays. One that grows far past the share of memory sheds itself.
	Shed() (released <-chan struct{})
	// WasShed returns a [LimitError] once either end has shed the device, and else nil.
	WasShed() error
}

// An ExpendableEndpoint is an [Endpoint] of a [SheddableDevice].
type ExpendableEndpoint interface {
	// SetExpendable says whether the connection can do without its device. At first it cannot.
	SetExpendable(expendable bool)
}
