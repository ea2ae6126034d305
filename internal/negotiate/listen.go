package negotiate

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/rsock"
)

// portPicks is how many ports a listener on port 0 tries, to find one that is
// free on every transport.
const portPicks = 4

const errReusePort = restriction("with SO_REUSEPORT an offer and its TCP connection may reach different listeners")

var errUnannounced = errors.New("the client did not offer it")

type timedListener interface {
	net.Listener
	SetDeadline(t time.Time) error
}

// Listen is net.ListenConfig.Listen over every transport.
func Listen(ctx context.Context, networkName, address string, cfg ListenConfig) (net.Listener, error) {
	if ctx == nil {
		ctx = context.Background() // package net needs none for a literal address
	}
	nw, ours := parseNetwork(networkName)
	if !ours {
		return cfg.Net.Listen(ctx, networkName, address)
	}
	at, err := cfg.place(nw)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	if at.lease != nil {
		defer at.lease.hold()()
	}
	var ln timedListener
	if nw.transport == TCP {
		ln, err = at.host.listenEverywhere(ctx, nw, address, cfg, at.excluded)
	} else {
		ln, err = at.host.listenDirect(ctx, nw, address, cfg)
	}
	switch {
	case err != nil:
		return nil, err
	case at.lease != nil:
		return &leasedListener{ln, at.lease, at.lease.hold()}, nil
	}
	return ln, nil
}

func listenError(nw network, addr net.Addr, err error) error {
	return &net.OpError{Op: "listen", Net: nw.name, Addr: addr, Err: bare(err)}
}

// bind completes fast from the program's options, and listens with it.
func (h *Host) bind(transport Transport, addr netip.AddrPort, cfg *ListenConfig, fast stack.ListenConfig) (*rsock.Listener, error) {
	s, err := h.stack(transport)
	if err != nil {
		return nil, err
	}
	fast.Config, fast.Backlog = cfg.Stream, cfg.Backlog
	ln, err := s.Listen(cfg.addrOn(transport, addr), fast)
	return (*rsock.Listener)(ln), bare(err)
}

// listenKernel also returns what keeps the port's connections on kernel TCP.
func listenKernel(ctx context.Context, nw network, address string, cfg ListenConfig) (tcp *net.TCPListener, needsTCP, err error) {
	kernel := cfg.Net
	if cfg.Net.Control != nil {
		kernel.Control = func(network, address string, raw syscall.RawConn) (err error) {
			needsTCP, err = watchControl(raw, func() error { return cfg.Net.Control(network, address, raw) })
			return err
		}
	}
	ln, err := kernel.Listen(ctx, nw.name, address)
	if err != nil {
		return nil, nil, err
	}
	tcp, _ = ln.(*net.TCPListener)
	if cfg.Backlog > 0 {
		setKernelBacklog(tcp, cfg.Backlog)
	}
	if reusesPort(tcp) {
		needsTCP = errReusePort
	}
	return tcp, needsTCP, nil
}

// listenEverywhere listens on TCP, and on what else it can.
func (h *Host) listenEverywhere(ctx context.Context, nw network, address string, cfg ListenConfig, excluded exclusions) (timedListener, error) {
	_, service, _ := net.SplitHostPort(address)
	number, err := strconv.Atoi(service)
	anyPort := service == "" || err == nil && number == 0
	for pick := 1; ; pick++ {
		tcp, needsTCP, err := listenKernel(ctx, nw, address, cfg)
		if err != nil {
			return nil, err
		}
		l := newListener(h, nw, tcp, cfg, excluded[TCP] == nil)
		l.bindStreams(excluded.onlyTCP(needsTCP))
		if anyPort && pick < portPicks && errors.Is(l.unannounced, syscall.EADDRINUSE) {
			_ = l.Close()
			continue
		}
		if len(l.streams) == 0 && !l.keepsTCP {
			_ = l.Close()
			return nil, listenError(nw, tcp.Addr(), l.unannounced.forbidden(excluded[TCP]))
		}
		for _, c := range l.unannounced.causes {
			if c.reason != ReasonUnannounced {
				logFailedBind(tcp.Addr(), c)
			}
		}
		if len(l.streams) == 0 {
			l.routes.Close()
			return &kernelListener{tcp, h, l.cfg, l.unannounced}, nil
		}
		return l.start(), nil
	}
}

func (l *listener) bindStreams(excluded exclusions) {
	for _, transport := range fastTransports {
		c := cause{transport: transport, reason: ReasonUnannounced, err: errUnannounced}
		if excluded[transport] != nil {
			c.reason, c.err = ReasonRestricted, excluded[transport]
		} else if err := l.bindStream(transport); err != nil {
			c = causeOf(transport, err)
		}
		l.unannounced.add(c)
	}
}

func (l *listener) bindStream(transport Transport) error {
	if _, err := l.host.stack(transport); err == nil && l.routes == nil {
		l.routes, _ = routes.Open()
	}
	ln, err := l.host.bind(transport, addrPortOf(l.tcp.Addr()), &l.cfg, stack.ListenConfig{
		IPv6Only: servesIPv6Only(l.tcp), Preamble: listenerPreamble,
		Screen: func(req stack.Request) (func(), error) { return l.takeOffer(transport, req) },
	})
	if err == nil {
		l.streams[transport] = ln
	}
	return err
}
