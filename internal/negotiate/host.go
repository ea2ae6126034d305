package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/rsock"
)

// reprobeInterval is how long a provider that failed to open is left alone. An
// adapter's driver may be loaded after the program starts.
const reprobeInterval = 10 * time.Second

// A Host is one process's view of the transports.
type Host struct {
	stacks    [kindCount]lazyStack // none for TCP
	failures  failureMemory
	peers     fabricPeers
	fallbacks [reasonCount]atomic.Uint64

	// Tests may change these before the host is used.
	noticeLifetime, streamGrace, firstAnswerWait time.Duration
	underIPsec                                   func(*routes.Table, *net.TCPConn) bool
}

// HostConfig gives [NewHost] its providers. A nil one is unavailable.
type HostConfig struct {
	SHM, RDMA ibv.Provider
	// Stack applies to both stacks, whose Network the host sets.
	Stack rsock.StackConfig
}

// NewHost returns a host on the given providers, for tests to put in a context
// with [WithHost].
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
		noticeLifetime: noticeLifetime, streamGrace: streamGrace, firstAnswerWait: firstAnswerWait,
		underIPsec: underIPsec,
	}
	h.stacks[SHM].open, h.stacks[RDMA].open = openSHM, openRDMA
	for _, kind := range fastKinds {
		h.stacks[kind].cfg = cfg
		h.stacks[kind].cfg.Network = kind.String()
	}
	return h
}

type hostKey struct{}

// WithHost makes the dials and listens that are given the returned context,
// package rnet's included, use h in place of the process's host.
func WithHost(ctx context.Context, h *Host) context.Context {
	return context.WithValue(ctx, hostKey{}, h)
}

// Stack returns the stack of SHM or RDMA, and makes it on first use.
func (h *Host) Stack(kind Kind) (*rsock.Stack, error) {
	if kind != SHM && kind != RDMA {
		return nil, fmt.Errorf("transport %v has no stack", kind)
	}
	return h.stacks[kind].get()
}

// OpenStacks returns the stacks that have been made, without making any.
func (h *Host) OpenStacks() map[Kind]*rsock.Stack {
	stacks := map[Kind]*rsock.Stack{}
	for _, kind := range fastKinds {
		if stack := h.stacks[kind].stack.Load(); stack != nil {
			stacks[kind] = stack
		}
	}
	return stacks
}

// Close aborts what runs on the host's stacks and waits for their release.
func (h *Host) Close() error {
	return errors.Join(h.stacks[SHM].close(), h.stacks[RDMA].close())
}

type opener func() (ibv.Provider, error)

type lazyStack struct {
	open  opener
	cfg   rsock.StackConfig
	stack atomic.Pointer[rsock.Stack] // stored under mu

	mu       sync.Mutex
	closed   bool
	err      error
	failedAt time.Time
}

func (l *lazyStack) get() (*rsock.Stack, error) {
	if stack := l.stack.Load(); stack != nil {
		return stack, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch stack := l.stack.Load(); {
	case stack != nil:
		return stack, nil
	case l.closed:
		return nil, net.ErrClosed
	case l.err != nil && time.Since(l.failedAt) < reprobeInterval:
		return nil, l.err
	}
	var stack *rsock.Stack
	provider, err := l.open()
	if err == nil {
		stack, err = rsock.NewStack(provider, l.cfg)
	}
	if err != nil {
		l.err, l.failedAt = err, time.Now()
		return nil, err
	}
	l.stack.Store(stack)
	return stack, nil
}

func (l *lazyStack) close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if stack := l.stack.Load(); stack != nil {
		return stack.Close()
	}
	return nil
}
