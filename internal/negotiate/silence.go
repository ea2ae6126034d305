package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"
	"weak"

	"github.com/rsock-go/rnet/rsock"
)

// On RoCE a host with no RDMA drops a request in silence, and so looks like one
// that is slow. A dial waits only briefly for a host that has never answered,
// and leaves its request open behind it to tell the two apart.

const (
	// firstAnswerWait is shared by all the dials that ask a host together.
	firstAnswerWait = 300 * time.Millisecond
	// repeatAnswerWait is for a host that was silent before.
	repeatAnswerWait = 20 * time.Millisecond
	// lateAnswerWait is how long the request stays open. It is under firstBackoff.
	lateAnswerWait = 4 * time.Second
	// lateAnswerLook is how often it checks that the program still uses the host.
	lateAnswerLook = 100 * time.Millisecond
	maxWatched     = 64
)

// fabricPeers is what is known of other hosts, by destination.host.
type fabricPeers struct {
	mu sync.Mutex
	// answered holds at most maxRemembered hosts.
	answered map[destination]struct{}
	// inquiries holds the other hosts while a request to them is open.
	inquiries map[destination]*inquiry
}

// An inquiry is the open requests to a host that has not answered. Its fields
// are guarded by fabricPeers.mu.
type inquiry struct {
	giveUp   time.Time
	requests int
	// late says that a request has outlived its dial. It is kept open for the
	// sake of the dials under way and the connections that they made on TCP.
	late    bool
	dialing int
	conns   []weak.Pointer[net.TCPConn]
}

func (p *fabricPeers) answers(host destination) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, ok := p.answered[host]
	return ok
}

func (p *fabricPeers) setAnswers(host destination, answers bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if delete(p.answered, host); !answers {
		return
	}
	if p.answered == nil {
		p.answered = map[destination]struct{}{}
	}
	for other := range p.answered {
		if len(p.answered) < maxRemembered {
			break
		}
		delete(p.answered, other)
	}
	p.answered[host] = struct{}{}
}

// ask counts a request until its call of leave.
func (p *fabricPeers) ask(host destination, wait time.Duration) (q *inquiry, leave func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if q = p.inquiries[host]; q == nil {
		if p.inquiries == nil {
			p.inquiries = map[destination]*inquiry{}
		}
		q = &inquiry{giveUp: time.Now().Add(wait)}
		p.inquiries[host] = q
	}
	q.requests++
	return q, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if q.requests--; q.requests == 0 {
			delete(p.inquiries, host)
		}
	}
}

// claimLate reports whether the caller's request is the one to stay open.
func (p *fabricPeers) claimLate(q *inquiry) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	taken := q.late
	q.late = true
	return !taken
}

// follow notes a dial that goes on over TCP for the host's silence. It must
// call connected, with nil if it fails.
func (p *fabricPeers) follow(host destination) (connected func(*net.TCPConn)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := p.inquiries[host]
	if q == nil {
		return nil
	}
	q.dialing++
	return func(tcp *net.TCPConn) {
		p.mu.Lock()
		defer p.mu.Unlock()
		q.dialing--
		if tcp != nil && len(q.conns) < maxWatched {
			q.conns = append(q.conns, weak.Make(tcp))
		}
	}
}

// followed reports whether the program has used the host since the last call.
func (p *fabricPeers) followed(q *inquiry) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	used := q.dialing > 0 || len(q.conns) > 0
	q.conns = slices.DeleteFunc(q.conns, func(conn weak.Pointer[net.TCPConn]) bool {
		open := false
		if tcp := conn.Value(); tcp != nil {
			control(tcp, func(int) { open = true })
		}
		return !open
	})
	return used
}

type answer struct {
	stream *rsock.Conn
	err    error
}

// hear notes a host that has accepted or refused a request.
func (h *Host) hear(host destination, err error) {
	if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		h.peers.setAnswers(host, true)
		h.failures.forget(host)
	}
}

// doubts reports whether the dial may wait only briefly for a host.
func (o *offer) doubts(host destination) bool {
	return o.NegotiationTimeout == 0 && o.excluded[TCP] == nil && !o.host.peers.answers(host) &&
		!isLocal(netip.AddrPortFrom(host.addr.Addr(), o.dst.Port()))
}

// inquire sends the request to a host in doubt, and waits briefly. ctx is the
// full wait, which applies again if another dial hears from the host meanwhile.
func (o *offer) inquire(ctx context.Context, host destination, connect func(context.Context) (*rsock.Conn, error)) (*rsock.Conn, error) {
	h, wait := o.host, o.host.firstAnswerWait
	if h.failures.waitedFor(host) >= firstAnswerWait {
		wait = repeatAnswerWait
	}
	q, leave := h.peers.ask(host, wait)
	request, cancel := context.WithCancel(context.Background())
	answered := make(chan answer, 1)
	go func() {
		stream, err := connect(request)
		h.hear(host, err)
		leave()
		answered <- answer{stream, err}
	}()

	giveUp := time.After(time.Until(q.giveUp))
	for waiting := true; waiting; {
		select {
		case a := <-answered:
			cancel()
			return a.stream, a.err
		case <-giveUp:
			waiting = h.peers.answers(host)
		case <-ctx.Done():
			waiting = false
		}
	}
	// The announced port stays reserved, or a stranger could match a late notice.
	port := o.port
	o.port, o.connected = nil, h.peers.follow(host)
	if !h.peers.claimLate(q) {
		cancel()
	}
	go func() {
		defer port.release()
		defer cancel()
		if a := h.peers.awaitLate(q, answered, cancel); a.err == nil {
			reset(a.stream)
		}
	}()
	return nil, cmp.Or(ctx.Err(), context.DeadlineExceeded)
}

// awaitLate ends the request early once the program has closed its connections
// to the host, so that no goroutine outlasts them for long.
func (p *fabricPeers) awaitLate(q *inquiry, answered <-chan answer, cancel func()) answer {
	for looks := lateAnswerWait / lateAnswerLook; ; looks-- {
		select {
		case a := <-answered:
			return a
		case <-time.After(lateAnswerLook):
			if looks <= 1 || !p.followed(q) {
				cancel()
			}
		}
	}
}
