package negotiate

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"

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
	excluded, err := cfg.check(nw)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	at, err := place(ctx, nw, excluded, &cfg.Stream)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	if at.lease != nil {
		defer at.lease.hold()()
	}
	var ln timedListener
	if nw.kind == TCP {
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

func (h *Host) bind(kind Kind, addr netip.AddrPort, ipv6Only bool, cfg *ListenConfig, screen func(rsock.Request) (func(), error)) (*rsock.Listener, error) {
	stack, err := h.Stack(kind)
	if err != nil {
		return nil, err
	}
	ln, err := stack.Listen(cfg.addrOn(kind, addr), rsock.ListenConfig{
		Config:   cfg.Stream,
		Backlog:  cfg.Backlog,
		IPv6Only: ipv6Only,
		Screen:   screen,
	})
	return ln, bare(err)
}

// listenKernel also returns what keeps the port's connections on kernel TCP.
func listenKernel(ctx context.Context, nw network, address string, cfg ListenConfig) (tcp *net.TCPListener, pinned, err error) {
	kernel := cfg.Net
	if cfg.Net.Control != nil {
		kernel.Control = func(network, address string, raw syscall.RawConn) (err error) {
			pinned, err = watchControl(raw, func() error { return cfg.Net.Control(network, address, raw) })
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
		pinned = errReusePort
	}
	return tcp, pinned, nil
}

// listenEverywhere listens on TCP, and on what else it can.
func (h *Host) listenEverywhere(ctx context.Context, nw network, address string, cfg ListenConfig, excluded exclusions) (timedListener, error) {
	_, service, _ := net.SplitHostPort(address)
	number, err := strconv.Atoi(service)
	anyPort := service == "" || err == nil && number == 0
	for pick := 1; ; pick++ {
		tcp, pinned, err := listenKernel(ctx, nw, address, cfg)
		if err != nil {
			return nil, err
		}
		l := newListener(h, nw, tcp, cfg, excluded[TCP] == nil)
		l.bindStreams(excluded.onlyTCP(pinned))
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
			return &kernelListener{h, l.cfg, tcp, l.unannounced}, nil
		}
		return l.start(), nil
	}
}

func (l *listener) bindStreams(excluded exclusions) {
	for _, kind := range fastKinds {
		c := cause{kind: kind, reason: ReasonUnannounced, err: errUnannounced}
		if excluded[kind] != nil {
			c.reason, c.err = ReasonRestricted, excluded[kind]
		} else if err := l.bindStream(kind); err != nil {
			c = causeOf(kind, err)
		}
		l.unannounced.add(c)
	}
}

func (l *listener) bindStream(kind Kind) error {
	if _, err := l.host.Stack(kind); err == nil && l.routes == nil {
		l.routes, _ = routes.Open()
	}
	ln, err := l.host.bind(kind, addrPortOf(l.tcp.Addr()), servesIPv6Only(l.tcp), &l.cfg, func(req rsock.Request) (func(), error) {
		return l.post(kind, req)
	})
	if err == nil {
		l.streams[kind] = ln
	}
	return err
}
