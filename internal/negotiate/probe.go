package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"weak"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

// On RoCE a host with no RDMA drops a request in silence, and so looks like one
// that is slow. A dial waits only briefly for a host that has never answered,
// and leaves its request open behind it to tell the two apart.

const (
	// firstAnswerWait is shared by all the dials that ask a host together.
	firstAnswerWait = 300 * time.Millisecond
	// repeatAnswerWait is for a host that has failed to answer before.
	repeatAnswerWait = 20 * time.Millisecond
	// lateAnswerWait is how long the request stays open. It is under firstBackoff.
	lateAnswerWait = 4 * time.Second
	// lateAnswerPoll is how often it checks that the program still uses the host.
	lateAnswerPoll = 100 * time.Millisecond
	maxWatched     = 64
)

// rdmaHosts is what is known of other hosts, by destination.host.
type rdmaHosts struct {
	mu sync.Mutex
	// answered holds at most maxRemembered hosts.
	answered map[destination]struct{}
	// probes holds the other hosts while a request to them is open.
	probes map[destination]*probe
}

// A probe is the open requests to a host that has not answered. Its fields,
// but for late, are guarded by rdmaHosts.mu.
type probe struct {
	giveUp   time.Time
	requests int
	// late says that a request has outlived its dial. It is kept open for the
	// sake of the dials under way and the connections that they made on TCP.
	late    atomic.Bool
	dialing int
	conns   []weak.Pointer[net.TCPConn]
}

func (r *rdmaHosts) answers(host destination) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, ok := r.answered[host]
	return ok
}

func (r *rdmaHosts) setAnswers(host destination, answers bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.answered, host); answers {
		r.answered = withRoom(r.answered)
		r.answered[host] = struct{}{}
	}
}

// joinProbe counts a request until its call of leave.
func (r *rdmaHosts) joinProbe(host destination, wait time.Duration) (p *probe, leave func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p = r.probes[host]; p == nil {
		p = &probe{giveUp: time.Now().Add(wait)}
		r.probes[host] = p
	}
	p.requests++
	return p, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if p.requests--; p.requests == 0 {
			delete(r.probes, host)
		}
	}
}

// trackDial notes a dial that goes on over TCP as the host has not answered.
// It must call connected, with nil if it fails.
func (r *rdmaHosts) trackDial(host destination) (connected func(*net.TCPConn)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.probes[host]
	if p == nil {
		return nil
	}
	p.dialing++
	return func(tcp *net.TCPConn) {
		r.mu.Lock()
		defer r.mu.Unlock()
		p.dialing--
		if tcp != nil && len(p.conns) < maxWatched {
			p.conns = append(p.conns, weak.Make(tcp))
		}
	}
}

// stillUsed reports whether the program has used the host since the last call.
func (r *rdmaHosts) stillUsed(p *probe) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	used := p.dialing > 0 || len(p.conns) > 0
	p.conns = slices.DeleteFunc(p.conns, func(conn weak.Pointer[net.TCPConn]) bool { return !isOpen(conn.Value()) })
	return used
}

// noteAnswer notes a host that has accepted or refused a request.
func (h *Host) noteAnswer(host destination, err error) {
	if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		h.rdmaHosts.setAnswers(host, true)
		h.failures.forget(host)
	}
}

// mayLackRDMA reports whether the dial is to wait only briefly for a host.
func (a *attempt) mayLackRDMA(host destination) bool {
	return a.NegotiationTimeout == 0 && a.excluded[TCP] == nil && !a.host.rdmaHosts.answers(host) &&
		!isLocal(netip.AddrPortFrom(host.addr.Addr(), a.dst.Port()))
}

// probeHost sends the request to a host that may lack RDMA, and waits briefly.
// ctx is the full wait, which applies again if the host answers another dial.
func (a *attempt) probeHost(ctx context.Context, host destination, connect func(context.Context) (*stream.Stream, error)) (*stream.Stream, error) {
	h, wait := a.host, a.host.firstAnswerWait
	if h.failures.waitedFor(host) >= firstAnswerWait {
		wait = repeatAnswerWait
	}
	p, leave := h.rdmaHosts.joinProbe(host, wait)
	request, cancel := context.WithCancel(context.Background())
	var (
		opened *stream.Stream
		err    error
	)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer cancel()
		defer leave()
		opened, err = connect(request)
		h.noteAnswer(host, err)
	}()

	giveUp := time.After(time.Until(p.giveUp))
	for waiting := true; waiting; {
		select {
		case <-ended:
			return opened, err
		case <-giveUp:
			waiting = h.rdmaHosts.answers(host)
		case <-ctx.Done():
			waiting = false
		}
	}
	a.connected = h.rdmaHosts.trackDial(host)
	if p.late.Swap(true) {
		cancel() // one open request is enough
	}
	go func() {
		if h.rdmaHosts.awaitLate(p, ended, cancel); err == nil {
			opened.Reset()
		}
	}()
	return nil, cmp.Or(ctx.Err(), context.DeadlineExceeded)
}

// awaitLate ends the request early once the program has closed its connections
// to the host, so that no goroutine outlasts them for long.
func (r *rdmaHosts) awaitLate(p *probe, ended <-chan struct{}, cancel func()) {
	for polls := lateAnswerWait / lateAnswerPoll; ; polls-- {
		select {
		case <-ended:
			return
		case <-time.After(lateAnswerPoll):
			if polls <= 1 || !r.stillUsed(p) {
				cancel()
			}
		}
	}
}
