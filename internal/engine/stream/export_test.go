package stream

import (
	"reflect"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/leaf/cpushare"
)

const (
	MsgOpen, MsgData, MsgUpdate, MsgFin                 = msgOpen, msgData, msgUpdate, msgFin
	FlagBlocked, FlagRetract, FlagRetracted, FlagClosed = flagBlocked, flagRetract, flagRetracted, flagClosed
	FlagAsk, FlagMore                                   = flagAsk, flagMore
)

// Oversleep does to a wait for the peer what a long pause of the process would:
// its timer fires before anything else has run.
func (s *Stream) Oversleep() {
	s.mu.Lock()
	s.peerTimeout.when = time.Now()
	s.mu.Unlock()
	s.checkTimers()
}

// FailThenDisconnect has a send fail, and the disconnect come before any call wakes.
func (s *Stream) FailThenDisconnect(status ibv.Status) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.qp.Fail(failure.OfCompletion(s.qp.Attr(), &ibv.Completion{Status: status}, true))
	s.qp.Fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected}})
}

// SpinFor is Config.SpinTime whatever the number of cores. A bubble's clock stands
// still, so there a spin ends after one poll for each nanosecond.
func (s *Stream) SpinFor(d time.Duration) {
	s.spin = progress.NewSpinPolicy(d, s.qp.Attr(), cpushare.NewGauge(func() cpushare.Share { return cpushare.Share{Processors: 2, Cores: 2} }))
}

// BlockBytes is the ordinary memory that holds the unread bytes.
func (s *Stream) BlockBytes() (total int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.in.inbox.pieces {
		if p.block != nil {
			total += len(p.block.Bytes)
		}
	}
	return total
}

// Locked reports whether the lock that the dispatch of completions needs is held.
func (s *Stream) Locked() bool { return held(&s.mu.Mutex) }

// CopyingUnlocked takes that lock, and reports whether a Read is copying meanwhile:
// some unread bytes are then out of the inbox.
func (s *Stream) CopyingUnlocked() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	inInbox := 0
	for _, p := range s.in.inbox.pieces {
		inInbox += len(p.data)
	}
	return s.in.reading && inInbox < s.in.unread()
}

// DispatchWaits reports whether completions are next in line for that lock.
func (s *Stream) DispatchWaits() bool {
	return held((*sync.Mutex)(reflect.ValueOf(&s.mu).Elem().FieldByName("next").Addr().UnsafePointer()))
}

func held(mu *sync.Mutex) bool {
	if mu.TryLock() {
		mu.Unlock()
		return false
	}
	return true
}

// Evict has the pool want the stream's buffers back, while a Read is or is not waiting for a core.
func (s *Stream) Evict(reading bool) {
	_ = s.set(func() { s.in.reading = reading })
	s.evict()
	_ = s.set(func() { s.in.reading = false })
}

// HoldFirmly has the window take a firm share of so many bytes, or none.
func (s *Stream) HoldFirmly(bytes int) { _ = s.set(func() { s.in.window.setFirmShare(bytes) }) }
