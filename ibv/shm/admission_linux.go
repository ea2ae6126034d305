package shm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

const (
	// linkMappings counts a header and the two parts of an arena, for each region.
	linkMappings = 6
	// A new link is expected to take sparseMemory, or committedMemory under strict overcommit.
	sparseMemory, committedMemory = 64 << 10, 6 << 20
	// maxDisplaced bounds the links that are shed for one. Another may take the room that was made.
	maxDisplaced = 3
	// minInRendezvous is how many rendezvous may be under way under any limit.
	minInRendezvous = 4
)

// A need is how much one end of a rendezvous depends on getting a link. The share binds
// only if neither end's is essential.
type need uint8

const (
	essential need = iota
	// urgent is optional, but may take the place of an idle link.
	urgent
	optional
)

func needOf(o *ibv.Optional) need {
	switch {
	case o == nil:
		return essential
	case o.MakeRoom != nil:
		return urgent
	}
	return optional
}

// admitting makes one step of the look at the rations and the charge.
var admitting sync.Mutex

// rendezvousShare bounds the optional rendezvous of a listener, and those that a provider
// dials. Each holds up to three descriptors.
func rendezvousShare() int {
	return int(min(max(ration.Descriptors.Share()/8, minInRendezvous), maxLinks))
}

var errCrowded = errors.New("too many rendezvous are under way")

// awaitTurn waits for about as long as a rendezvous takes.
func awaitTurn(ctx context.Context) error {
	select {
	case <-time.After(time.Millisecond):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// rendezvousSlots returns how many a listener may have under way.
func rendezvousSlots(o *ibv.Optional) int {
	if o == nil {
		return maxInRendezvous
	}
	return min(rendezvousShare(), maxInRendezvous)
}

func (p *Provider) linkAddressSpace() int64 { return 2 * int64(arenaOffset+p.arenaSize) }

// admitLink charges a link that is about to be made to the rations, or refuses it. ours may be nil.
func (l *link) admitLink(ours *ibv.Optional, dialers need) error {
	if err := checkFileSize(int64(arenaOffset + l.provider.arenaSize + l.provider.spareSize)); err != nil {
		return err
	}
	l.socket.noteNumber()
	isEssential := ours == nil || l.socket.peerNeed == essential
	for displaced := 0; ; displaced++ {
		lack := l.charge(isEssential, displaced > 0)
		if lack == welcome {
			ration.Alert() // somebody must now watch the address space
			return nil
		}
		mayDisplace := dialers == urgent && ours.MakeRoom != nil && displaced < maxDisplaced && !ration.Memory.Spared()
		if !mayDisplace || !ours.MakeRoom() {
			return verdictLimits[lack].Reached(nil)
		}
	}
}

// charge returns welcome, or else what is lacking. A link that replaces another brings
// the process no nearer to a limit.
func (l *link) charge(isEssential, replaces bool) verdict {
	p := l.provider
	admitting.Lock()
	defer admitting.Unlock()
	if !isEssential {
		if lack := p.lack(replaces); lack != welcome {
			return lack
		}
	}
	l.tenure.begin(isEssential)
	ration.Descriptors.Charge(1)
	ration.AddressSpace.Charge(p.linkAddressSpace())
	ration.Mappings.Charge(linkMappings)
	return welcome
}

// lack returns the share that has no room for another link, or welcome.
func (p *Provider) lack(replaces bool) verdict {
	fits := func(r *ration.Ration, n int64) bool { return r.Used()+n <= r.Share() }
	size := p.linkAddressSpace()
	// Some descriptors are kept for the wires of the links that are busy.
	forWires := max(min(maxWireEnds(), ration.Descriptors.Share()/8)-wireEnds.Load(), 0)
	switch {
	case !fits(ration.Descriptors, 1+forWires) || !replaces && ration.Descriptors.Spared():
		return refusedDescriptorShare
	case !fits(ration.AddressSpace, size) || !replaces && !ration.AddressSpaceFits(size):
		return refusedAddressShare
	case !fits(ration.Mappings, linkMappings):
		return refusedMappingShare
	case !replaces && !p.memoryFits(ration.Mappings.Used()/linkMappings):
		return refusedMemoryShare
	}
	return welcome
}

// memoryFits leaves a quarter of the share for the links that there are to grow in.
func (p *Provider) memoryFits(links int64) bool {
	each := int64(sparseMemory)
	if strict, _ := p.strictOvercommit(); strict {
		each = committedMemory
	}
	// The newest have yet to be measured.
	expected := max(ration.Memory.Used(), links*each) + each
	return !ration.Memory.Spared() && (links == 0 || expected <= ration.Memory.Share()/4*3)
}

func (s *socket) noteNumber() {
	_ = s.file.Raw.Control(func(fd uintptr) { ration.NoteDescriptor(int(fd)) })
}

// reportShortage tells the listener of a limit at this end, and waits until it has heard.
// It returns why, with what the listener has to add.
func (s *socket) reportShortage(why error) error {
	if !errors.As(why, new(*ibv.LimitError)) || errors.Is(why, unix.ECONNREFUSED) {
		return why
	}
	s.refuse(why, 0)
	for {
		message, fds, err := s.receive()
		if closePassed(fds); err != nil {
			return why
		}
		if h, _ := parseHello(message, allVersions); h.verdict > unawaited {
			return fmt.Errorf("%w, and %w", why, ibv.ErrUnawaited)
		}
	}
}

// refuse tells a dialer why it gets no link, and first the listener's program if that is a limit.
func (ln *listener) refuse(s *socket, why error) {
	var bits verdict
	if met, ok := errors.AsType[*ibv.LimitError](why); ok && ln.optional != nil && ln.optional.OnShortage != nil {
		if name, heard := strings.CutSuffix(met.Limit, atListener); heard {
			met = &ibv.LimitError{Limit: name + " at the shm dialer", Remedy: met.Remedy}
		}
		if !ln.optional.OnShortage(met) {
			bits = unawaited
		}
	}
	s.refuse(why, bits)
}
