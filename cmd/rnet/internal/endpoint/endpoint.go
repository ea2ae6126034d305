// Package endpoint dials and serves the addresses that the command is given.
package endpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

var networks = []string{"tcp", "tcp4", "tcp6", "rdma", "rdma4", "rdma6", "shm"}

// An Address is written [network://]host:port. The network defaults to tcp.
type Address struct{ Network, HostPort string }

// Parse reads an address.
func Parse(s string) (Address, error) {
	a := Address{"tcp", settings.Trim(s)}
	if network, rest, found := strings.Cut(a.HostPort, "://"); found {
		a = Address{strings.ToLower(network), rest}
	}
	if !slices.Contains(networks, a.Network) {
		return a, fmt.Errorf("address %q: the network is not one of %s", s, strings.Join(networks, ", "))
	}
	_, port, err := net.SplitHostPort(a.HostPort)
	if err != nil {
		return a, fmt.Errorf("address %q is not [network://]host:port", s)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return a, fmt.Errorf("address %q: the port is not a number up to 65535", s)
	}
	return a, nil
}

func (a Address) String() string {
	if a.Network == "tcp" {
		return a.HostPort
	}
	return a.Network + "://" + a.HostPort
}

// Negotiates reports whether the ends choose the transport.
func (a Address) Negotiates() bool { return strings.HasPrefix(a.Network, "tcp") }

// WithPort returns another port of the same host and network.
func (a Address) WithPort(port uint16) Address {
	host, _, _ := net.SplitHostPort(a.HostPort)
	return Address{a.Network, net.JoinHostPort(host, strconv.Itoa(int(port)))}
}

// AddrPort returns the address of a listener or of a connection's end.
func AddrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// Options are the library's options that the command exposes.
type Options struct {
	Transports  []rnet.Transport
	Device      string
	Port        int
	SpinTime    time.Duration
	DialTimeout time.Duration
	// Allow lists the peers that a listener admits. Empty admits all.
	Allow []netip.Prefix
	// Log, if set, hears of a server that keeps its client waiting.
	Log *slog.Logger
}

// Dial connects to a.
func (o Options) Dial(ctx context.Context, a Address) (rnet.Conn, error) {
	d := rnet.Dialer{Timeout: o.DialTimeout, Transports: o.Transports, Device: o.Device, Port: o.Port, SpinTime: o.SpinTime}
	conn, err := d.DialContext(ctx, a.Network, a.HostPort)
	if err != nil {
		return nil, err
	}
	return conn.(rnet.Conn), nil
}

// Listen listens at a.
func (o Options) Listen(ctx context.Context, a Address) (net.Listener, error) {
	lc := rnet.ListenConfig{Transports: o.Transports, Device: o.Device, Port: o.Port, SpinTime: o.SpinTime}
	if len(o.Allow) > 0 {
		lc.Admit = o.Admits
	}
	return lc.Listen(ctx, a.Network, a.HostPort)
}

// Admits applies Allow.
func (o Options) Admits(peer netip.AddrPort) bool {
	ip := peer.Addr().Unmap().WithZone("")
	return len(o.Allow) == 0 || slices.ContainsFunc(o.Allow, func(p netip.Prefix) bool { return p.Contains(ip) })
}

// Reset closes conn so that the peer cannot take the end for a complete stream.
func Reset(conn rnet.Conn) {
	rnet.CountBytes(conn)
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// IsReset knows Winsock's number too, which package syscall does not map.
func IsReset(err error) bool {
	const wsaeConnReset = syscall.Errno(10054)
	return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, wsaeConnReset)
}

// ReadEach passes everything up to EOF to use. It avoids ReadFrom and WriteTo,
// whose errors do not tell a file from the connection.
func ReadEach(r io.Reader, buf []byte, use func([]byte) error) error {
	_, err := io.CopyBuffer(consumer(use), struct{ io.Reader }{r}, buf)
	return err
}

type consumer func([]byte) error

func (use consumer) Write(p []byte) (int, error) { return len(p), use(p) }

// Accept passes each connection to take, until ctx ends or ln fails for good.
// It returns with the port free. It waits out a shortage, of which it logs the start.
func Accept(ctx context.Context, ln net.Listener, log *slog.Logger, take func(rnet.Conn)) error {
	const shortagePause = 100 * time.Millisecond
	closeListener := sync.OnceFunc(func() { _ = ln.Close() }) // a second Close would not wait for the first
	defer closeListener()
	defer context.AfterFunc(ctx, closeListener)()
	for short := false; ; {
		conn, err := ln.Accept()
		var passing interface{ Temporary() bool }
		switch {
		case err == nil:
			short = false
			take(conn.(rnet.Conn))
		case ctx.Err() != nil:
			return nil
		case errors.As(err, &passing) && passing.Temporary():
			if !short {
				log.Warn("cannot accept for now", "error", err.Error())
			}
			short = true
			time.Sleep(shortagePause)
		default:
			return err
		}
	}
}
