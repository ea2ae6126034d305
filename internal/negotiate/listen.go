package negotiate

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// portPicks is how many ports a listener on port 0 tries, to find one that is
// free on every transport.
const portPicks = 4

var errUnannounced = errors.New("the client did not offer it")

type timedListener interface {
	net.Listener
	SetDeadline(t time.Time) error
}

// A SocketListener is a listener of network tcp, which has the kernel's socket.
type SocketListener interface {
	timedListener
	syscall.Conn
	File() (*os.File, error)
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
	if err != nil {
		return nil, err
	}
	return at.lease.listener(ln), nil
}

func listenError(nw network, addr net.Addr, err error) error {
	return &net.OpError{Op: "listen", Net: nw.name, Addr: addr, Err: bare(err)}
}

// bind completes fast from the program's options, and listens with it.
func (h *Host) bind(transport Transport, addr netip.AddrPort, cfg *ListenConfig, fast stack.ListenConfig) (*stack.Listener, error) {
	s, err := h.stack(transport)
	if err != nil {
		return nil, err
	}
	fast.Config, fast.Backlog = cfg.Stream, cfg.Backlog
	ln, err := s.Listen(cfg.addrOn(transport, addr), fast)
	return ln, bare(err)
}

// listenEverywhere listens on TCP, and on what else it can.
func (h *Host) listenEverywhere(ctx context.Context, nw network, address string, cfg ListenConfig, excluded exclusions) (timedListener, error) {
	_, service, _ := net.SplitHostPort(address)
	number, err := strconv.Atoi(service)
	anyPort := service == "" || err == nil && number == 0
	for pick := 1; ; pick++ {
		l := newListener(h, nw, cfg, excluded[TCP] == nil)
		tcp, err := l.listen(ctx, address, cfg.Net, excluded)
		if err != nil {
			l.discard()
			return nil, err
		}
		if anyPort && pick < portPicks && errors.Is(l.unannounced, syscall.EADDRINUSE) {
			l.discard()
			_ = tcp.Close()
			continue
		}
		ln, err := l.serve(tcp, excluded)
		if err != nil {
			_ = tcp.Close()
		}
		return ln, err
	}
}

// serve starts l on the transports that it has bound. After an error tcp is still the caller's.
func (l *listener) serve(tcp *net.TCPListener, excluded exclusions) (timedListener, error) {
	if l.servesOnlyTCP() && !l.keepsTCP {
		l.discard()
		return nil, listenError(l.network, tcp.Addr(), l.unannounced.forbidden(excluded[TCP]))
	}
	for _, c := range l.unannounced.causes {
		if c.reason != ReasonUnannounced {
			logFailedBind(tcp.Addr(), c)
		}
	}
	if err := l.folderErr(); err != nil {
		l.logFolderFailure(logging.Now, err)
	}
	if l.cfg.Backlog > 0 {
		setKernelBacklog(tcp, l.cfg.Backlog)
	}
	if l.servesOnlyTCP() {
		l.discard()
		return &kernelListener{tcp, l.host, l.cfg, l.unannounced}, nil
	}
	return l.start(tcp), nil
}

// listen binds a port that has a number on the other transports first. So a dial
// whose TCP connection succeeds is sure to find them, if it looks again.
func (l *listener) listen(ctx context.Context, address string, kernel net.ListenConfig, excluded exclusions) (*net.TCPListener, error) {
	var needsTCP error
	var ipv6Only bool
	program := kernel.Control
	kernel.Control = func(network, address string, raw syscall.RawConn) (err error) {
		if program != nil {
			if needsTCP, err = watchControl(raw, func() error { return program(network, address, raw) }); err != nil {
				return err
			}
		}
		ipv6Only, l.reusesPort = servesIPv6Only(raw), reusesPort(raw)
		l.shared.Store(l.reusesPort)
		if addr := controlAddr(network, address); addr.Port() != 0 {
			l.bindStreams(addr, ipv6Only, excluded.onlyTCP(needsTCP))
			for transport := range l.streams {
				l.lateUntil[transport] = time.Now().Add(lateWindow)
			}
		}
		return nil
	}
	ln, err := withDescriptor(ctx, l.host, func() (net.Listener, error) { return l.cfg.bind(ctx, &kernel, l.network.name, address) })
	if err != nil {
		return nil, err
	}
	tcp, _ := ln.(*net.TCPListener)
	// The last listener may have let go of the port in between.
	l.bindStreams(addrPortOf(tcp.Addr()), ipv6Only, excluded.onlyTCP(needsTCP))
	return tcp, nil
}

// controlAddr returns the address that Control's socket will have.
func controlAddr(network, address string) netip.AddrPort {
	host, service, _ := net.SplitHostPort(address)
	port, _ := strconv.ParseUint(service, 10, 16)
	ip, _ := netip.ParseAddr(host)
	if !ip.IsValid() || ip.IsUnspecified() {
		if ip = netip.IPv4Unspecified(); network == "tcp6" {
			ip = netip.IPv6Unspecified()
		}
	}
	return netip.AddrPortFrom(ip.Unmap(), uint16(port))
}

func (l *listener) servesOnlyTCP() bool { return l.serves == [transportCount]bool{} }

// bindStreams binds the transports that are not yet bound. On a shared port it
// serves those that another process has bound too.
func (l *listener) bindStreams(addr netip.AddrPort, ipv6Only bool, excluded exclusions) {
	l.addr, l.ipv6Only, l.unannounced = addr, ipv6Only, new(Fallback)
	for _, transport := range fastTransports {
		c := cause{transport: transport, reason: ReasonUnannounced, err: errUnannounced}
		if excluded[transport] != nil {
			c.reason, c.err = ReasonRestricted, excluded[transport]
		} else if err := l.reserveDescriptors(transport); err != nil {
			c = causeOf(transport, err)
		} else if err := l.bindStream(transport); err != nil && (!l.shared.Load() || !errors.Is(err, syscall.EADDRINUSE)) {
			c = causeOf(transport, err)
		}
		if l.serves[transport] = c.reason == ReasonUnannounced; !l.serves[transport] {
			l.returnDescriptors(transport)
		} else if transport == SHM {
			c = l.postSigns(c)
		}
		l.unannounced.add(c)
	}
}

func (l *listener) bindStream(transport Transport) error {
	if l.streams[transport] != nil {
		return nil
	}
	if _, err := l.host.stack(transport); err == nil && l.routes == nil {
		l.routes, _ = routes.Share()
	}
	ln, err := l.listenForOffers(transport)
	if err == nil {
		l.streams[transport] = ln
	}
	return err
}

func (l *listener) listenForOffers(transport Transport) (*stack.Listener, error) {
	return l.host.bind(transport, l.addr, &l.cfg, stack.ListenConfig{
		IPv6Only: l.ipv6Only, Preamble: listenerPreamble,
		Optional: l.optional(transport, l.noteShortage),
		Screen:   func(req stack.Request) (func(), error) { return l.takeOffer(transport, req) },
		MakeRoom: func(ctx context.Context, _ stack.Request) bool {
			return transport == RDMA && l.host.anchored.MakeRoom(ctx)
		},
	})
}
