package stream

import (
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// SetExpendable says whether a stream with a tag, until it is tied, may be ended along with its device.
func (s *Stream) SetExpendable(expendable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tie.expendable = expendable
}

// A Hold is what a stream has of its device.
type Hold struct {
	Device   ibv.Device
	Endpoint ibv.Endpoint
	// Expendable is false for a stream that is, or may become, a whole connection.
	Expendable bool
	// Used is about when data last passed, or now while some is under way.
	Used time.Time
}

// Hold works from the moment that the device has admitted the stream.
func (s *Stream) Hold() Hold {
	s.mu.Lock()
	tied := s.tied()
	h := Hold{s.qp.Device(), s.qp.Endpoint(), tied || s.tie != nil && s.tie.expendable, s.started}
	s.mu.Unlock()
	if tied {
		var idle bool
		if h.Used, idle = s.IdleSince(); !idle {
			h.Used = time.Now()
		}
	}
	return h
}

// WasShed returns why either end has given up dev, if one has.
func WasShed(dev ibv.Device) error {
	if sheddable, ok := dev.(ibv.SheddableDevice); ok {
		return sheddable.WasShed()
	}
	return nil
}
