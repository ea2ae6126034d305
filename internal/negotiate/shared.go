package negotiate

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/engine/wire"
)

const (
	// sharedGrace bounds how long a connection waits for its invitation, and then for its
	// path, before Accept returns it. After a wait in vain for a path, none waits for holdRest.
	sharedGrace, holdRest = 100 * time.Millisecond, time.Second
	// A connection of crowdedAge, or twice that if it is bare, keeps none in the kernel's
	// queue waiting. So a burst of dials is greeted within afarAge.
	crowdedAge, crowdPoll = 20 * time.Millisecond, 5 * time.Millisecond
	// A dialer on another host cannot invite, and counts on no greeting after afarWait.
	// So none is sent after afarAge, nor once more than afarBytes have come: the
	// dialer may have exited, and a greeting would reset what its kernel has yet to send.
	afarAge, afarWait = 100 * time.Millisecond, 500 * time.Millisecond
	afarBytes         = 4 << 10
)

var (
	errUninvited = errors.New("the client no longer expects a greeting")
	errJoinsLate = errors.New("its path has yet to join")
)

// sharing is a listener's part in a port at which other processes may accept too.
// It then takes no offers, since their connections may go elsewhere, and takes from
// the kernel's queue only what a call of Accept is sure to return.
type sharing struct {
	// shared never turns false.
	shared     atomic.Bool
	reusesPort bool
	// nowShared is closed by share.
	nowShared chan struct{}

	// The listener's lock guards the rest.
	holdsResume time.Time
	posts       []net.Listener
}

// share precedes the giving out of the socket. Its caller may be in a synctest bubble.
func (l *listener) share() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.shared.Swap(true) {
		close(l.nowShared)
		l.reservePull()
	}
}

// tendSharedPort ends the offers that were open when the port became shared, once
// their connections have had time to come here.
func (l *listener) tendSharedPort() {
	if !l.shared.Load() {
		select {
		case <-l.nowShared:
		case <-l.ctx.Done():
			return
		}
	}
	l.tendPorts()
	select {
	case <-time.After(l.host.sharedGrace):
		l.stopTaking()
	case <-l.ctx.Done():
	}
}

func (l *listener) sharedRefusal() wire.Refusal {
	if l.keepsTCP {
		return wire.RefusedShared
	}
	return wire.RefusedSharedBare
}

// takeInvited greets a connection from this host, if its dialer still wants that.
func (l *listener) takeInvited(ctx context.Context, tcp *net.TCPConn, m mark) *member {
	// A dialer invites before its program can write. Even a pull in a hurry gives it a moment.
	mayCome := func() bool {
		age := ageOf(tcp)
		return isIdle(tcp) && age < l.host.sharedGrace && (ctx.Err() == nil || age < l.host.crowdedAge)
	}
	serves := l.serves[m.transport] && l.netns == processNamespace()
	var answer *os.File
	if serves {
		answer = answerInvitation(tcp, mayCome)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case answer != nil:
		greeted := l.greetForDoor(tcp, client{transport: m.transport, addr: canonical(addrPortOf(tcp.RemoteAddr())).Addr()}, m.kind == invitedBare)
		if greeted == nil || greeted.tcp == nil {
			_ = answer.Close()
		} else {
			greeted.holdForDialer(answer)
		}
		return greeted
	case serves:
		l.stayOnTCP(tcp, fallbackOfOffer(m.transport, errUninvited))
	default:
		l.stayOnTCP(tcp, l.unannounced)
	}
	return nil
}

// holdForDialer ends the hold when the dialer has its path too, or has given up.
func (m *member) holdForDialer(answer *os.File) {
	m.answer = answer
	m.listener.workers.Go(func() {
		defer interruptWhenDone(m.listener.ctx, answer)()
		_, _ = answer.Read(make([]byte, 1))
		m.listener.mu.Lock()
		defer m.listener.mu.Unlock()
		m.release(errJoinsLate)
	})
}

// takeFromAfar greets a connection to a shared port from another host.
func (l *listener) takeFromAfar(tcp *net.TCPConn, c client) *member {
	if count, ended := arrived(tcp); ended || count > afarBytes || l.keepsTCP && ageOf(tcp) > l.host.afarAge {
		l.stayOnTCP(tcp, fallbackOfOffer(c.transport, errUninvited))
		return nil
	}
	return l.greetForDoor(tcp, c, l.mayBeBare(c))
}

// greetForDoor holds the connection while its dialer comes to the door. A bare
// path must join before Accept, and any other can do so later.
func (l *listener) greetForDoor(tcp *net.TCPConn, c client, bare bool) *member {
	established := time.Now().Add(-ageOf(tcp)) // which the greeting resets
	m, grace := l.enrol(tcp, c, true), l.host.sharedGrace
	if m == nil {
		return nil
	}
	switch m.established, m.bare = established, m.bare || bare; {
	case m.bare:
		grace = l.host.joinGrace
	case time.Now().Before(l.holdsResume):
		m.release(errJoinsLate)
		return m
	}
	l.poll(grace, func(expired bool) (done bool) {
		if m.tcp != nil && (expired || !isIdle(m.tcp)) {
			l.holdsResume = time.Now().Add(holdRest)
			m.release(errJoinsLate)
		}
		return m.tcp == nil
	})
	return m
}
