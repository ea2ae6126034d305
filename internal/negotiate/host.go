package negotiate

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
	"github.com/rsock-go/rnet/rsock"
)

// reprobeInterval is how long a provider that failed to open is left alone. An
// adapter's driver may be loaded after the program starts.
const reprobeInterval = 10 * time.Second

// A Host is one process's view of the transports.
type Host struct {
	stacks    [transportCount]lazyStack // none for TCP
	failures  failureMemory
	rdmaHosts rdmaHosts
	habits    habits
	pairs     pairs
	doors     doorTable
	marks     markSupport
	folders   folder.Folders
	fallbacks [reasonCount]atomic.Uint64
	anchored  anchor.Group
	// waitingKeepers counts the attempts at a later path that are to come.
	waitingKeepers atomic.Int64
	addrs          addressCache
	shedder        shedder
	refusals       refusals
	// lackedRoom is when a dial last waited for a queue pair in vain.
	lackedRoom atomic.Pointer[time.Time]

	// Tests may change these before the host is used.
	offerLifetime, joinGrace, lateGrace, firstAnswerWait time.Duration
	sharedGrace, sharedWait, afarAge, afarWait, fileWait time.Duration
	crowdedAge                                           time.Duration
	onThisHost                                           func(netip.AddrPort) bool
	underIPsec                                           func(*routes.Table, *net.TCPConn) bool
	arrivalTTL                                           func(tcp *net.TCPConn, ipv4 bool) int
}

// HostConfig gives [NewHost] its providers. A nil one is unavailable.
type HostConfig struct {
	SHM, RDMA ibv.Provider
	// Stack applies to both stacks, whose Network the host sets.
	Stack rsock.StackConfig
}

// NewHost returns a host on the given providers.
func NewHost(cfg HostConfig) *Host {
	given := func(p ibv.Provider) opener {
		return func() (ibv.Provider, error) {
			if p == nil {
				return nil, fmt.Errorf("%w: this host has no provider", ibv.ErrUnavailable)
			}
			return p, nil
		}
	}
	return newHost(given(cfg.SHM), given(cfg.RDMA), cfg.Stack)
}

func newHost(openSHM, openRDMA opener, cfg rsock.StackConfig) *Host {
	h := &Host{
		offerLifetime: offerLifetime, joinGrace: joinGrace, lateGrace: lateGrace, firstAnswerWait: firstAnswerWait,
		sharedGrace: sharedGrace, sharedWait: sharedWait, afarAge: afarAge, afarWait: afarWait, fileWait: fileWait, crowdedAge: crowdedAge,
		onThisHost: isLocal, underIPsec: underIPsec, arrivalTTL: arrivalTTL,
		rdmaHosts: rdmaHosts{probes: map[destination]*probe{}},
	}
	h.stacks[SHM].open, h.stacks[RDMA].open = openSHM, openRDMA
	for _, transport := range fastTransports {
		h.stacks[transport].cfg = cfg
		h.stacks[transport].cfg.Network = transport.String()
	}
	return h
}

// stack returns the stack of SHM or RDMA, and makes it on first use.
func (h *Host) stack(transport Transport) (*stack.Stack, error) { return h.stacks[transport].get() }

// OpenStacks iterates over the stacks that have been made, that of SHM first.
func (h *Host) OpenStacks(yield func(Transport, *stack.Stack) bool) {
	for _, transport := range fastTransports {
		if s := h.stacks[transport].stack.Load(); s != nil && !yield(transport, s) {
			return
		}
	}
}

// Anchored returns the connections of network tcp that have a path, or may get one.
func (h *Host) Anchored() *anchor.Group { return &h.anchored }

// Close aborts what runs on the host's stacks and waits for their release.
func (h *Host) Close() error {
	h.shedder.close()
	return errors.Join(h.stacks[SHM].close(), h.stacks[RDMA].close())
}

type opener func() (ibv.Provider, error)

type lazyStack struct {
	open  opener
	cfg   rsock.StackConfig
	onUse func(devices int)           // may be nil
	stack atomic.Pointer[stack.Stack] // stored under mu, which statistics must not wait for

	mu       sync.Mutex
	closed   bool
	err      error
	failedAt time.Time
}

func (l *lazyStack) get() (*stack.Stack, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch s := l.stack.Load(); {
	case s != nil:
		return s, nil
	case l.closed:
		return nil, net.ErrClosed
	case l.err != nil && time.Since(l.failedAt) < reprobeInterval:
		return nil, l.err
	}
	var s *stack.Stack
	provider, err := l.open()
	if err == nil {
		s, err = stack.New(provider, stack.Limits(l.cfg))
	}
	if err != nil {
		l.err, l.failedAt = err, time.Now()
		return nil, err
	}
	s.OnUse(l.onUse)
	l.stack.Store(s)
	return s, nil
}

func (l *lazyStack) close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if s := l.stack.Load(); s != nil {
		return s.Close()
	}
	return nil
}
