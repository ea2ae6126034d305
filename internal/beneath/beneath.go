package beneath

import (
	"context"
	"log/slog"
	"net"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/negotiate"
)

// A Control is net.Dialer.ControlContext.
type Control = func(ctx context.Context, network, address string, raw syscall.RawConn) error

func init() { negotiate.KeepNoFallbacks() }

// Serves reports whether the dial or listen that package net has been asked for is ours to make.
func Serves() bool { return !negotiate.SwitchedOff() && !calledByLibrary() }

// Dial connects to one address. connect makes the kernel's connection with the
// given control, which may be nil, in place of d's. contextError is how package net
// reports the end of a context.
//
// It returns the kernel's connection, and a [*Conn] unless that stays plain.
func Dial(ctx context.Context, network string, addr *net.TCPAddr, d *net.Dialer,
	connect func(context.Context, Control) (*net.TCPConn, error), contextError func(error) error,
) (*net.TCPConn, *Conn, error) {
	conn, err := negotiate.DialAddr(ctx, network, addr, negotiate.DialConfig{
		Options: options(d.KeepAlive, d.KeepAliveConfig),
		Net:     *d,
		Connect: func(ctx context.Context, kernel *net.Dialer, _, _ string) (net.Conn, error) {
			tcp, err := connect(ctx, kernel.ControlContext)
			if err != nil {
				return nil, err
			}
			return tcp, nil
		},
	})
	if ended := negotiate.ContextErrorOf(bare(err)); ended != nil {
		return nil, nil, contextError(ended)
	}
	return sorted(conn, err)
}

// sorted tells a plain connection from one whose calls must be diverted.
func sorted(conn net.Conn, err error) (*net.TCPConn, *Conn, error) {
	if tcp, plain := conn.(*net.TCPConn); plain || err != nil {
		return tcp, nil, bare(err)
	}
	anyDiverted.Store(true)
	c := &Conn{stream: conn.(connection)}
	tcp, path := negotiate.PartsOf(conn)
	// rnet.TransportOf is out of the program's reach. A connection that has no path is logged already.
	if !logging.Silent() && negotiate.TransportOf(conn) != negotiate.TCP {
		logging.Now(slog.LevelInfo, "connection has a path", slog.String("transport", negotiate.TransportOf(conn).String()),
			slog.String("local", conn.LocalAddr().String()), slog.String("remote", conn.RemoteAddr().String()))
	}
	if anchored, ok := conn.(*anchor.Handle); ok {
		c.raw = anchored.DivertedSyscallConn()
	} else if path != nil {
		c.raw = &bareRawConn{path: path, tcp: tcp}
	} else {
		c.raw, _ = conn.(syscall.Conn).SyscallConn() // it fails only for a nil connection
	}
	return tcp, c, nil
}

func options(keepAlive time.Duration, config net.KeepAliveConfig) negotiate.Options {
	return negotiate.Options{Stream: stack.Config{KeepAlive: keepAlive, KeepAliveConfig: config}}
}

// bare strips the *net.OpError from err. Every call's error passes here.
func bare(err error) error {
	if err != nil && exiting.Load() {
		select {}
	}
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost layer is ours
		return op.Err
	}
	return err
}

// ReadDescriptor is what syscall.Read asks first. It keeps no reference to p.
func ReadDescriptor(fd int, p []byte) (n int, err error, handled bool) { //nolint:staticcheck // as package net orders them
	if fd >= firstToken {
		return readBare(fd, p)
	}
	return anchor.ReadDiverted(fd, p)
}
