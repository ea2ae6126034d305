package rsock

import (
	"context"
	"net/netip"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A Stack runs streams over one provider. It holds no goroutine, descriptor or
// registered memory until it is used, and gives them back when it no longer is.
type Stack stack.Stack

func (s *Stack) engine() *stack.Stack { return (*stack.Stack)(s) }

// NewStack returns a stack over provider.
func NewStack(provider ibv.Provider, cfg StackConfig) (*Stack, error) {
	s, err := stack.New(provider, stack.Limits(cfg))
	return (*Stack)(s), err
}

// Close resets every connection, closes every listener, and waits until all
// that they held is released.
func (s *Stack) Close() error { return s.engine().Close() }

// Dial connects to a listener. It returns once the peer's stack has agreed,
// without waiting for Accept. ctx covers only the set-up.
//
// The error is the bare cause, for the caller to put in a *net.OpError with the
// names that it knows.
func (s *Stack) Dial(ctx context.Context, dst netip.AddrPort, cfg DialConfig) (*Conn, error) {
	path, err := s.engine().Dial(ctx, dst, stack.DialConfig{Config: stack.Config(cfg.Config), Source: cfg.Source})
	if err != nil {
		return nil, err
	}
	return (*Conn)(path.HandOver()), nil
}

// Listen binds addr, where port 0 picks a free port. Its error is a bare cause,
// as that of [Stack.Dial] is.
func (s *Stack) Listen(addr netip.AddrPort, cfg ListenConfig) (*Listener, error) {
	admit := cfg.Admit
	l, err := s.engine().Listen(addr, stack.ListenConfig{
		Config: stack.Config(cfg.Config), Backlog: cfg.Backlog, IPv6Only: cfg.IPv6Only,
		Screen: func(r stack.Request) (func(), error) {
			if admit != nil && !admit(Request{r.Local, r.Remote}) {
				return nil, wire.RefusedFilter
			}
			return nil, nil
		},
	})
	return (*Listener)(l), err
}
