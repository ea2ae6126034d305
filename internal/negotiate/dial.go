package negotiate

import (
	"cmp"
	"context"
	"net"
	"slices"
	"time"
)

const (
	defaultFallbackDelay = 300 * time.Millisecond
	// minAddressShare is the least time that one of several addresses gets.
	minAddressShare = 2 * time.Second
)

// A dialer is one call of Dial.
type dialer struct {
	DialConfig
	placement
	network network
	trace   connectTrace
	local   *net.TCPAddr // Net.LocalAddr, or nil
}

// Dial is net.Dialer.DialContext over every transport.
//
// Package net looks the addresses up and connects each, but cannot be left to walk
// the list. It takes no order for PreferSubnet, succeeds only with an IP socket,
// and runs both families off the caller's thread, so outside its namespace.
func Dial(ctx context.Context, networkName, address string, cfg DialConfig) (net.Conn, error) {
	if ctx == nil {
		panic("nil context") // as package net does
	}
	nw, ours := parseNetwork(networkName)
	if !ours {
		return cfg.Net.DialContext(ctx, networkName, address)
	}
	if !cfg.Net.Deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, cfg.Net.Deadline)
		defer cancel()
	}
	if cfg.Net.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cfg.Net.Timeout)
		defer cancel()
	}

	d := &dialer{DialConfig: cfg, network: nw}
	ctx, d.trace = takeConnectTrace(ctx, nw.name)
	addrs, err := d.plan(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: nw.name, Err: err}
	}
	if d.lease != nil {
		defer d.lease.hold()()
	}
	conn, err := d.dial(ctx, addrs)
	if err == nil && d.lease != nil {
		conn = d.lease.conn(conn)
	}
	return conn, err
}

func (d *dialer) dial(ctx context.Context, addrs []*net.TCPAddr) (net.Conn, error) {
	if d.network.transport != TCP {
		// The winner of a race would often be known only after the server had accepted both.
		return inTurn(ctx, d, addrs, d.direct)
	}
	winner, err := d.race(ctx, addrs)
	if err != nil {
		return nil, err
	}
	conn, err := winner.finish(ctx)
	d.trace.done(winner.addr, err)
	return conn, err
}

func (d *dialer) opError(addr *net.TCPAddr, err error) error {
	return &net.OpError{Op: "dial", Net: d.network.name, Source: d.Net.LocalAddr, Addr: addr, Err: err}
}

// race tries the first address's family, and after a head start the other one
// beside it (RFC 6555). The first family's error is the one reported.
func (d *dialer) race(ctx context.Context, addrs []*net.TCPAddr) (*attempt, error) {
	otherFamily := func(addr *net.TCPAddr) bool { return isIPv4(addr) != isIPv4(addrs[0]) }
	if !slices.ContainsFunc(addrs, otherFamily) || d.Net.FallbackDelay < 0 {
		return inTurn(ctx, d, addrs, d.startAttempt)
	}
	second, first := partition(addrs, otherFamily)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var rival *attempt
	firstFailed, rivalDone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(rivalDone)
		select {
		case <-ctx.Done():
			return
		case <-firstFailed:
		case <-time.After(cmp.Or(d.Net.FallbackDelay, defaultFallbackDelay)):
		}
		if rival, _ = inTurn(ctx, d, second, d.startAttempt); rival != nil {
			cancel()
		}
	}()
	winner, err := inTurn(ctx, d, first, d.startAttempt)
	if err == nil {
		cancel()
	} else {
		close(firstFailed)
	}
	<-rivalDone
	switch {
	case rival == nil:
		return winner, err
	case winner == nil:
		return rival, nil
	}
	rival.abandon()
	d.trace.done(rival.addr, nil)
	return winner, nil
}

// inTurn tries each address with its share of the time, and reports the first
// error. It leaves the trace of the address that it reaches open.
func inTurn[T any](ctx context.Context, d *dialer, addrs []*net.TCPAddr, reach func(context.Context, *net.TCPAddr) (T, error)) (none T, firstErr error) {
	for i, addr := range addrs {
		if err := contextError(ctx); err != nil {
			return none, d.opError(addr, err)
		}
		share := ctx
		if deadline, ok := ctx.Deadline(); ok && i < len(addrs)-1 {
			var cancel context.CancelFunc
			share, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(len(addrs)-i), minAddressShare))
			defer cancel()
		}
		d.trace.start(addr)
		reached, err := reach(share, addr)
		if err == nil {
			return reached, nil
		}
		err = d.opError(addr, err)
		d.trace.done(addr, err)
		firstErr = cmp.Or(firstErr, err)
	}
	return none, firstErr
}
