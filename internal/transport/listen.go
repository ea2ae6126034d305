package transport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet/rsock"
)

// portPicks is how many ports a listener on port 0 tries, to find one that is
// free on every transport.
const portPicks = 4

var (
	errUnannounced = errors.New("the client did not offer it")
	errReusePort   = restriction("with SO_REUSEPORT an offer and its TCP connection may reach different listeners")
)

// Listen is net.ListenConfig.Listen over every transport.
func Listen(ctx context.Context, networkName, address string, cfg ListenConfig) (net.Listener, error) {
	nw, ours := parseNetwork(networkName)
	if !ours {
		return cfg.Net.Listen(ctx, networkName, address)
	}
	excluded, err := cfg.check(nw)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	h, err := hostOf(ctx)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	if nw.kind == TCP {
		return h.listenEverywhere(ctx, nw, address, cfg, excluded)
	}
	return h.listenDirect(ctx, nw, address, cfg)
}

func listenError(nw network, addr net.Addr, err error) error {
	return &net.OpError{Op: "listen", Net: nw.name, Addr: addr, Err: bare(err)}
}

// listenDirect listens on the one transport that the network names.
func (h *Host) listenDirect(ctx context.Context, nw network, address string, cfg ListenConfig) (net.Listener, error) {
	addrs, err := resolve(ctx, nil, nw, address)
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	addr := addrs[max(slices.IndexFunc(addrs, isIPv4), 0)]
	bind := addrPortOf(addr)
	if isWildcard(addr) {
		bind = netip.AddrPortFrom(netip.IPv6Unspecified(), bind.Port())
		if nw.family == "4" {
			bind = netip.AddrPortFrom(netip.IPv4Unspecified(), bind.Port())
		}
	}
	// A tagged request is an offer to whoever holds the TCP port.
	ln, err := h.bind(nw.kind, nw, bind, &cfg, func(req rsock.Request) bool {
		return len(req.Tag) == 0 && cfg.admits(req.Remote)
	})
	if err != nil {
		return nil, listenError(nw, addr, err)
	}
	return ln, nil
}

func (h *Host) bind(kind Kind, nw network, addr netip.AddrPort, cfg *ListenConfig, admit func(rsock.Request) bool) (*rsock.Listener, error) {
	stack, err := h.Stack(kind)
	if err != nil {
		return nil, err
	}
	ln, err := stack.Listen(cfg.addrOn(kind, addr), rsock.ListenConfig{
		Config:   cfg.Stream,
		Backlog:  cfg.Backlog,
		IPv6Only: nw.family == "6",
		Admit:    admit,
	})
	return ln, bare(err)
}

// listenEverywhere listens on TCP, and on what else it can.
func (h *Host) listenEverywhere(ctx context.Context, nw network, address string, cfg ListenConfig, excluded exclusions) (net.Listener, error) {
	_, service, _ := net.SplitHostPort(address)
	anyPort := service == "" || service == "0"
	for pick := 1; ; pick++ {
		ln, err := cfg.Net.Listen(ctx, nw.name, address)
		if err != nil {
			return nil, err
		}
		tcp, _ := ln.(*net.TCPListener)
		if cfg.Backlog > 0 {
			setKernelBacklog(tcp, cfg.Backlog)
		}
		l := newListener(h, nw, tcp, cfg, excluded[TCP] == nil)
		l.bindStreams(excluded)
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
		l.start()
		return l, nil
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
	if reusesPort(l.tcp) {
		return errReusePort
	}
	ln, err := l.host.bind(kind, l.network, addrPortOf(l.tcp.Addr()), &l.cfg, func(req rsock.Request) bool {
		return l.post(kind, req)
	})
	if err == nil {
		l.streams[kind] = ln
	}
	return err
}
