package negotiate

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

const (
	// A link that has been idle for linkIdle gives way to a busy connection. After a
	// search for one in vain, none is made for searchRest.
	linkIdle, searchRest = 250 * time.Millisecond, 100 * time.Millisecond
	// releaseWait bounds the wait for the memory of a link that was shed.
	releaseWait = time.Second
	// trimTime is how long links have to give pages back before one is shed for memory.
	trimTime = 2 * time.Second
	// lookPeriod is how often links look at a shortage that may end, or begin, unannounced.
	lookPeriod = 250 * time.Millisecond
	// A call with no descriptor to be freed tries again after each of briefWaits, which double
	// from a millisecond. rnet holds some for a moment only, as when it turns a dialer away.
	briefWaits = 3
)

// A shedder gives up shm links that the process cannot afford. Their connections go on over TCP.
type shedder struct {
	// started is set by the first dial or listener that can do without its links.
	started atomic.Bool
	// owed counts the descriptors that are to be given back.
	owed atomic.Int64
	// looks counts the calls for a look at the limits, from the start of the one under way.
	looks atomic.Int64

	// choosing is held from the choice of a link until it has ended.
	choosing sync.Mutex
	// nextSearch is under choosing.
	nextSearch time.Time

	// overSince belongs to the look under way. It is when memory was first seen past its share.
	overSince time.Time

	mu      sync.Mutex
	closed  bool
	unwatch func()
	timer   *time.Timer
}

// optional marks a dial or a listener on shm whose connections can go on over TCP.
// An urgent one may take the place of an idle link.
func (h *Host) optional(urgent bool) *ibv.Optional {
	if s := &h.shedder; !s.started.Load() {
		s.mu.Lock()
		if !s.started.Swap(true) && !s.closed {
			s.unwatch = ration.Watch(h.lookSoon)
		}
		s.mu.Unlock()
	}
	if urgent {
		return &ibv.Optional{MakeRoom: h.shedIdle}
	}
	return new(ibv.Optional)
}

func (s *shedder) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed = true; s.unwatch != nil {
		s.unwatch()
	}
	if s.timer != nil {
		s.timer.Stop()
	}
}

// peers needs the lock for choosing.
func (h *Host) peers() []*stack.Peer {
	if fast := h.stacks[SHM].stack.Load(); fast != nil {
		return fast.Peers()
	}
	return nil
}

// shed ends up to n links, least recently used first.
func (h *Host) shed(n int64) (released []<-chan struct{}) {
	h.shedder.choosing.Lock()
	defer h.shedder.choosing.Unlock()
	for _, p := range h.peers() {
		if int64(len(released)) == n {
			break
		}
		if done := p.Shed(); done != nil {
			released = append(released, done)
		}
	}
	return released
}

// shedIdle ends the link that has been idle for longest, if any is idle.
func (h *Host) shedIdle() bool {
	released := h.endIdleLink()
	if released != nil {
		awaitRelease(released)
	}
	return released != nil
}

func (h *Host) endIdleLink() (released <-chan struct{}) {
	s := &h.shedder
	s.choosing.Lock()
	defer s.choosing.Unlock()
	if time.Now().Before(s.nextSearch) {
		return nil
	}
	for _, p := range h.peers() {
		if time.Since(p.Used) >= linkIdle {
			if released = p.Shed(); released != nil {
				return released
			}
		}
	}
	s.nextSearch = time.Now().Add(searchRest)
	return nil
}

func awaitRelease(released <-chan struct{}) {
	select {
	case <-released:
	case <-time.After(releaseWait):
	}
}

// lookSoon has the links held to the limits, by one goroutine.
func (h *Host) lookSoon() {
	s := &h.shedder
	if bubble.Inside() || s.looks.Add(1) > 1 {
		return
	}
	go func() {
		for looks := int64(1); looks > 0; looks = s.looks.Add(-looks) {
			if h.look() {
				h.lookLater()
			}
		}
	}()
}

func (h *Host) lookLater() {
	s := &h.shedder
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
	case s.timer == nil:
		s.timer = time.AfterFunc(lookPeriod, h.lookSoon)
	default:
		s.timer.Reset(lookPeriod)
	}
}

// look sheds links until the process is within its limits, or has none that it can do without.
func (h *Host) look() (again bool) {
	s := &h.shedder
	if owed := max(s.owed.Swap(0), ration.Descriptors.Used()-ration.Descriptors.Share()); owed > 0 {
		h.shed(owed)
	}
	for ration.AddressSpaceOwed() || ration.Mappings.Over() {
		released := h.shed(1)
		if len(released) == 0 {
			break
		}
		awaitRelease(released[0])
	}
	switch {
	case !ration.Memory.Over():
		s.overSince = time.Time{}
	case s.overSince.IsZero():
		s.overSince = time.Now()
	case time.Since(s.overSince) >= trimTime:
		s.overSince = time.Now()
		h.shedForMemory(ration.Memory.Used() - ration.Memory.Share())
	}
	// Nothing tells of a heap that grows.
	return !s.overSince.IsZero() || ration.AddressSpace.Used() > 0 && ration.AddressSpaceLimited()
}

// shedForMemory ends links for the bytes that are owed, and leaves the last. Those of
// less than the mean size free little, so they go after the others.
func (h *Host) shedForMemory(owed int64) {
	h.shedder.choosing.Lock()
	defer h.shedder.choosing.Unlock()
	peers := h.peers()
	var total int64
	for _, p := range peers {
		total += p.Memory
	}
	small := func(p *stack.Peer) bool { return p.Memory < total/int64(len(peers)) }
	left := len(peers)
	for _, wanted := range []bool{false, true} {
		for _, p := range peers {
			if small(p) == wanted && owed > 0 && left > 1 && p.Shed() != nil {
				owed, left = owed-p.Memory, left-1
			}
		}
	}
}

// noteSocket learns from the number of a new socket how near the process is to its limit.
func (h *Host) noteSocket(socket syscall.Conn) {
	s := &h.shedder
	if !s.started.Load() || bubble.Inside() {
		return
	}
	var owed int64
	control(socket, func(fd int) { owed = ration.NoteDescriptor(fd) })
	if ration.AddressSpace.Used() > 0 && (owed > 0 || ration.Descriptors.Over()) {
		s.owed.Store(owed)
		h.lookSoon()
	}
}

// withDescriptor calls open, which makes a socket, and again for as long as rnet can free a descriptor that it lacks.
func withDescriptor[T any](ctx context.Context, h *Host, open func() (T, error)) (T, error) {
	for waits := 0; ; {
		socket, err := open()
		if !lacksDescriptor(err) || !h.shedder.started.Load() || bubble.Inside() {
			return socket, err
		}
		if ration.NoteNoDescriptor(); (len(h.shed(1)) > 0 || h.folders.TurnAway()) && ctx.Err() == nil {
			continue
		}
		if waits == briefWaits {
			return socket, err
		}
		if fast := h.stacks[SHM].stack.Load(); fast != nil {
			fast.Economize()
		}
		select {
		case <-time.After(time.Millisecond << waits):
			waits++
		case <-ctx.Done():
			waits = briefWaits
		}
	}
}

// lacksDescriptor passes over the errors of the program's Control, which must not run twice.
func lacksDescriptor(err error) bool {
	_, isPlain := bare(err).(*os.SyscallError) //nolint:errorlint // see above
	return isPlain && (lacksDescriptorFor("socket", err) || lacksDescriptorFor("accept4", err))
}

func lacksDescriptorFor(name string, err error) bool {
	call, ok := errors.AsType[*os.SyscallError](err)
	return ok && call.Syscall == name && (errors.Is(call, syscall.EMFILE) || errors.Is(call, syscall.ENFILE))
}
