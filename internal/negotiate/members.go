package negotiate

import (
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/rsock"
)

// joinGrace bounds how long a connection that has been greeted is kept from
// Accept for its dialer's request, and again for the check. The path can join
// later all the same. staleGrace takes its place behind offers that are all stale.
const joinGrace, staleGrace = 2 * time.Second, 100 * time.Millisecond

var (
	errNoOffer   = errors.New("it has no offer open")
	errWentOn    = errors.New("the client went on over TCP")
	errReleased  = errors.New("the connection has gone on over TCP")
	errNoRequest = errors.New("the client did not claim it in time")
	errUnchecked = errors.New("its test transfers did not end in time")
)

// A member is an accepted connection that has a secret. The listener's lock guards it.
type member struct {
	listener *listener
	client   client
	secret   secret
	// tcp is set until the connection goes to the queue, and conn from then on if it is anchored.
	tcp  *net.TCPConn
	conn *anchor.Conn
	// hold runs while the connection waits for a request, in its client's line.
	hold *time.Timer
	// taken and answer, which is that to an invitation, are closed as tcp is cleared. Either may be nil.
	taken  chan struct{}
	answer io.Closer
	// established is when the kernel made the connection, and bare says that it is of no use without a path.
	established time.Time
	bare        bool
	setAside    bool
	// claimed says that an offer's stream has proved itself, and serial is that of the newest ticket.
	claimed bool
	serial  uint32
}

// greet greets an idle connection, and holds it if an offer is open for it.
func (l *listener) greet(tcp *net.TCPConn, c client) *member {
	if !isIdle(tcp) {
		l.stayOnTCP(tcp, l.fallbackOf(c.transport, errWentOn))
		return nil
	}
	m := l.enrol(tcp, c, l.keepsTCP)
	switch {
	case m == nil:
	case l.lines.hasOffer(c):
		m.bare = m.bare || l.mayBeBare(c)
		m.holdForRequest()
	default:
		m.release(errNoOffer)
	}
	return m
}

// enrol writes the greeting. It returns nil if it has disposed of the connection.
func (l *listener) enrol(tcp *net.TCPConn, c client, withDoor bool) *member {
	g := greeting{secret: newSecret()}
	if !l.keepsTCP {
		g.terms = termBare
	}
	if c.transport == RDMA && l.host.underIPsec(l.routes, tcp) {
		g.terms |= termIPsec
	} else if c.inFolder {
		l.nameFolderDoor(&g)
	} else if withDoor {
		g.door, g.addrs = l.openDoor(c.transport)
	}
	_, err := tcp.Write(g.encode()) // a new socket has room for it
	if g.terms&termIPsec != 0 && err == nil {
		l.stayOnTCP(tcp, fallbackOfOffer(c.transport, errIPsec))
		return nil
	} else if err != nil {
		reset(tcp) // the program would never hear of the failure
		return nil
	}
	m := &member{listener: l, client: c, secret: g.secret, tcp: tcp, established: time.Now(), bare: !l.keepsTCP}
	l.members[m.secret.id] = m
	return m
}

func (m *member) holdForRequest() {
	l, grace := m.listener, staleGrace
	if l.lines.hasFreshOffer(m.client) {
		grace = l.host.joinGrace
	}
	l.lines.addMember(m)
	m.hold = l.poll(grace, func(expired bool) (done bool) {
		switch {
		case m.hold == nil:
		case expired:
			l.lines.blameOffers(m)
			m.release(errNoRequest)
		case !isIdle(m.tcp):
			m.release(errWentOn)
		}
		return m.hold == nil
	})
	if l.lines.held > l.backlog { // a dial that is under way claims its own at once
		l.lines.oldestMember(m.client).release(wire.RefusedBacklog)
	}
}

func fallbackOfOffer(transport Transport, err error) *Fallback {
	if errors.As(err, new(*ibv.LimitError)) {
		return &Fallback{[]cause{causeOf(transport, err)}}
	}
	return &Fallback{[]cause{causeOfUnproven(transport, "the client's offer came to nothing", err)}}
}

func (m *member) endHold() {
	if m.hold != nil {
		m.hold.Stop()
		m.hold = nil
		m.listener.lines.removeMember(m)
		m.listener.queue.RecheckDemand()
	}
}

// claim returns the member for which an offer's stream has proved itself, or nil.
func (l *listener) claim(r joinRequest, readErr error) *member {
	m := l.members[r.id]
	if readErr != nil || m == nil || m.claimed || m.client.transport != r.transport || !r.proves(&m.secret) {
		return nil
	}
	m.claimed = true
	if m.endHold(); r.terms&(termCheck|termBare) == termCheck {
		m.holdForCheck()
	}
	return m
}

// holdForCheck bounds the wait for a check, whose end a silent path never reports.
func (m *member) holdForCheck() {
	m.listener.poll(m.listener.host.joinGrace, func(expired bool) (done bool) {
		switch {
		case m.tcp == nil:
		case expired:
			m.release(errUnchecked)
		case !isIdle(m.tcp):
			m.release(errWentOn)
		}
		return m.tcp == nil
	})
}

// admit ends a join, whose check has given err. It takes over s.
func (m *member) admit(s *stream.Stream, r joinRequest, err error) {
	l, bare := m.listener, r.terms&termBare != 0
	switch {
	case err != nil:
	case r.terms&termIPsec != 0:
		err = errIPsec
	case l.members[m.secret.id] != m || bare && m.tcp == nil || !bare && !l.keepsTCP:
		err = errReleased
	case bare && l.queue.Closed(): // a dial that succeeded now could not start again
		err = net.ErrClosed
	case !bare && m.conn == nil:
		err = m.anchor(errNoOffer)
	}
	if answer := func() error { return r.answer(s, &m.secret) }; err == nil && bare {
		err = answer()
	} else if err == nil {
		err = m.conn.Join(s, answer)
	}
	switch {
	case err != nil:
		s.Reset()
		m.release(err)
	case bare:
		conn := holdAddresses(s, l.network, m.take())
		delete(l.members, m.secret.id)
		l.enqueue(conn)
	case m.answer == nil && m.take() != nil:
		l.enqueue(m.conn.HandOver())
	}
}

// take returns the TCP connection if it has yet to go to the queue, where the caller puts it.
func (m *member) take() (tcp *net.TCPConn) {
	if m.endHold(); m.tcp != nil && m.taken != nil {
		close(m.taken)
	}
	if m.answer != nil {
		_, m.answer = m.answer.Close(), nil
	}
	if m.setAside {
		m.setAside = false
		m.listener.setAside--
	}
	m.listener.promised = slices.DeleteFunc(m.listener.promised, func(held *member) bool { return held == m })
	tcp, m.tcp = m.tcp, nil
	return tcp
}

func (m *member) onPath() bool { return m.conn != nil && m.conn.OnPath() }

func (m *member) anchor(why error) (err error) {
	l := m.listener
	m.conn, err = l.host.anchor(m.tcp, l.network, m.client.transport, m, fallbackOfOffer(m.client.transport, why))
	return err
}

// release queues the connection as it is, unless it is there already.
func (m *member) release(why error) {
	l := m.listener
	if m.tcp == nil {
		return
	}
	if l.releaseEarlier(m.client, m); m.onPath() {
		m.take()
		l.enqueue(m.conn.HandOver())
		return
	}
	fallback := l.fallbackOf(m.client.transport, why)
	if m.conn == nil && (errors.Is(why, errIPsec) || !l.keepsTCP || l.ctx.Err() != nil || m.anchor(why) != nil) {
		delete(l.members, m.secret.id)
		l.stayOnTCP(m.take(), fallback)
		return
	}
	m.conn.SetWhy(fallback)
	l.host.countFallback(m.take(), fallback, logging.Later)
	l.enqueue(m.conn.HandOver())
}

// releaseAll resets, after Close, the connections that are on their way to the queue.
func (l *listener) releaseAll() {
	for _, m := range l.members {
		m.release(net.ErrClosed)
	}
	for key, p := range l.parked {
		delete(l.parked, key)
		reset(p.tcp)
	}
}

// Only the dialer makes paths.
func (*member) PathEnded(bool) {}
func (*member) PathWanted()    {}

func (m *member) Closed() {
	go func() {
		l := m.listener
		l.mu.Lock()
		delete(l.members, m.secret.id)
		l.mu.Unlock()
		l.closeUnusedDoors()
	}()
}

// holdAddresses makes s a whole connection. tcp stays open and idle, so that no
// other connection gets its addresses.
func holdAddresses(s *stream.Stream, nw network, tcp *net.TCPConn) *holdingConn {
	local, _ := tcp.LocalAddr().(*net.TCPAddr)
	remote, _ := tcp.RemoteAddr().(*net.TCPAddr)
	s.Rename(stream.Names{Network: nw.name, Local: local, Remote: remote})
	control(tcp, func(fd int) { markDescribed(uintptr(fd)) })
	conn := (*rsock.Conn)(s.HandOver())
	// The stream, unlike its wrapper, is in use for as long as a call is blocked.
	cleanup := runtime.AddCleanup(conn, func(tcp *net.TCPConn) { _ = tcp.Close() }, tcp)
	return &holdingConn{conn, tcp, func() {
		cleanup.Stop()
		_ = tcp.Close()
	}}
}
