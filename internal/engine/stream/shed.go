package stream

import (
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// SetExpendable says whether a stream with a tag may be ended along with its device. Tie
// makes it so, until either end declares it sole.
func (s *Stream) SetExpendable(expendable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setExpendable(expendable)
}

func (s *Stream) setExpendable(expendable bool) {
	if e, ok := s.qp.Endpoint().(ibv.ExpendableEndpoint); ok {
		e.SetExpendable(expendable && !s.tie.sole)
	}
}

// LastUse returns the stream's device, and about when data last passed, or now while
// some is under way. It works from the moment that the device has admitted the stream.
func (s *Stream) LastUse() (dev ibv.Device, used time.Time) {
	s.mu.Lock()
	tied := s.tied()
	s.mu.Unlock()
	if !tied {
		return s.qp.Device(), s.started
	}
	used, idle := s.IdleSince()
	if !idle {
		used = time.Now()
	}
	return s.qp.Device(), used
}

// WasShed returns why either end has given up dev, if one has.
func WasShed(dev ibv.Device) error {
	if sheddable, ok := dev.(ibv.SheddableDevice); ok {
		return sheddable.WasShed()
	}
	return nil
}
