package negotiate

import (
	"context"
	"net"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/rsock"
)

// This is what package beneath needs, and the library does not.

// DialAddr is [Dial] on network tcp, tcp4 or tcp6, for a caller that has done the
// rest of a net.Dialer's work: time limits, lookups, the choice of address and the trace.
func DialAddr(ctx context.Context, networkName string, addr *net.TCPAddr, cfg DialConfig) (conn net.Conn, err error) {
	d := &dialer{DialConfig: cfg}
	d.network, _ = parseNetwork(networkName)
	d.local, _ = cfg.Net.LocalAddr.(*net.TCPAddr)
	if d.placement, err = d.place(d.network); err != nil {
		return nil, d.opError(addr, err)
	}
	if d.lease != nil {
		defer d.lease.hold()()
	}
	a, err := d.startAttempt(ctx, addr)
	if err != nil {
		return nil, d.opError(addr, err)
	}
	if conn, err = a.finish(ctx); err == nil && d.lease != nil {
		conn = d.lease.conn(conn)
	}
	return conn, err
}

// KeepNoFallbacks spares each plain connection its record, in a process where nobody
// can call [FallbackOf]. It must come before the first connection.
func KeepNoFallbacks() { fallbackByConn.unused = true }

// PartsOf returns the kernel's connection under one of network tcp, which is not the
// caller's to use, and the path if that is bare.
func PartsOf(conn net.Conn) (tcp *net.TCPConn, bare *rsock.Conn) {
	switch conn := conn.(type) {
	case *anchor.Handle:
		return anchor.KernelConnOf(conn), nil
	case *lateGreetingConn:
		return conn.greeting.tcp, nil
	case *holdingConn:
		return conn.tcp, conn.Conn
	}
	tcp, _ = conn.(*net.TCPConn)
	return tcp, nil
}

// Read is conn.Read for one of network tcp. Unlike a call through the interface, it
// lets p stay on its caller's stack.
func Read(conn net.Conn, p []byte) (int, error) {
	switch conn := conn.(type) {
	case *anchor.Handle:
		return conn.Read(p)
	case *lateGreetingConn:
		return conn.Read(p)
	case *holdingConn:
		return conn.Read(p)
	}
	return conn.(*net.TCPConn).Read(p)
}

// ContextErrorOf returns the context's own error if err is what this package has
// made of one, and else nil.
func ContextErrorOf(err error) error {
	switch err.(type) { //nolint:errorlint // one that Control has wrapped is the program's
	case canceledError:
		return context.Canceled
	case timeoutError:
		return context.DeadlineExceeded
	}
	return nil
}
