package negotiate

import (
	"net/netip"
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// A shortage is a listener's account of the dials that a limit has left without an shm link.
// They could make no offer. Their connections are greeted all the same, to get a path later.
type shortage struct {
	// why is the last limit, and at when it was met.
	why error
	at  time.Time
	// awaited is when one was last told that its connection would be taken. Several dials
	// can share a refusal, so they cannot be counted.
	awaited time.Time
}

var errListenerShare = &ibv.LimitError{
	Limit: "file descriptors that rnet's listeners may use", Remedy: "raise RLIMIT_NOFILE (ulimit -n), of which they take a sixteenth",
}

// reserveDescriptors admits a listener that can do without a transport only within the
// share.
func (l *listener) reserveDescriptors(transport Transport) error {
	if _, err := l.host.stack(transport); err != nil || !l.keepsTCP || l.descriptors[transport] > 0 {
		return nil //nolint:nilerr // the bind reports it
	}
	wanted := int64(1)
	if ip := l.addr.Addr(); transport == SHM && !ip.IsUnspecified() && ip != netip.IPv6Loopback() && ip != netip.AddrFrom4([4]byte{127, 0, 0, 1}) {
		wanted++ // for its claim
	}
	if !ration.ListenerDescriptors.Take(wanted) {
		return errListenerShare
	}
	l.descriptors[transport] = wanted
	return nil
}

func (l *listener) returnDescriptors(transports ...Transport) {
	for _, transport := range transports {
		ration.ListenerDescriptors.Give(l.descriptors[transport])
		l.descriptors[transport] = 0
	}
}

// optional is nil unless the listener's connections on a transport can do without a link.
func (l *listener) optional(transport Transport, onShortage func(why error) bool) *ibv.Optional {
	if transport != SHM || !l.keepsTCP {
		return nil
	}
	optional := l.host.optional(true)
	optional.OnShortage = onShortage
	return optional
}

// noteShortage cannot know whose member has been turned away.
func (d *door) noteShortage(why error) bool {
	for _, l := range *d.listeners.Load() {
		l.mu.Lock()
		l.shortage.why, l.shortage.at = why, time.Now()
		l.mu.Unlock()
	}
	return true
}

// noteShortage hears of a dial that has no link, and reports whether it is to wait for a greeting.
func (l *listener) noteShortage(why error) (awaited bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shortage.why, l.shortage.at = why, time.Now()
	select {
	case <-l.started:
		if l.ctx.Err() != nil || !l.mayTakeAhead() {
			return false
		}
		l.queue.RecheckDemand()
	default: // it looks as it starts
	}
	l.shortage.awaited = l.shortage.at
	return true
}

// mayTakeAhead reports whether the listener can afford to take one more connection before Accept
// asks for it, and so all that are ahead of it. A program may call Accept only while it has descriptors.
func (l *listener) mayTakeAhead() bool { return l.affords(l.queue.Len() + queuedAt(l.tcp)) }

// affords reports whether one more connection may wait for Accept with a descriptor.
func (l *listener) affords(waiting int) bool {
	return waiting == 0 || !l.keepsTCP || !ration.Descriptors.Spared() && int64(waiting) < ration.Descriptors.Share()
}

// awaitsUnlinked reports whether such a dial may be waiting for its greeting.
func (l *listener) awaitsUnlinked() bool {
	return time.Since(l.shortage.awaited) < l.host.firstAnswerWait
}

func (l *listener) wasShort(transport Transport) bool {
	return transport == SHM && l.shortage.why != nil && time.Since(l.shortage.at) < l.host.offerLifetime
}

// mayBeUnlinked reports whether a marked connection may be such a dial's.
func (l *listener) mayBeUnlinked(transport Transport, source netip.AddrPort) bool {
	return l.wasShort(transport) && l.onHostOf(transport, source, source)
}

// fallbackOf blames a recent shortage for a connection that no offer has claimed.
func (l *listener) fallbackOf(transport Transport, why error) *Fallback {
	if l.wasShort(transport) && slices.Contains([]error{errNoOffer, errWentOn, errNoRequest, errJoinsLate}, why) {
		why = l.shortage.why
	}
	return fallbackOfOffer(transport, why)
}

// releaseHeld lets Accept have the connections that have cost a descriptor, before it
// hears that there is none. Their paths can join later.
func (l *listener) releaseHeld() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, m := range l.members {
		if !m.bare {
			m.release(errJoinsLate)
		}
	}
	for key, p := range l.parked {
		delete(l.parked, key)
		l.stayOnTCP(p.tcp, l.whyUnannounced())
	}
}
