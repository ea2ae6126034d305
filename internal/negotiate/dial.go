package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"syscall"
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

// An attempt has reached one address, and may yet lose to another.
type attempt interface {
	// finish returns the connection, or releases everything and fails.
	finish(ctx context.Context) (net.Conn, error)
	abandon()
}

// Dial is net.Dialer.DialContext over every transport.
func Dial(ctx context.Context, networkName, address string, cfg DialConfig) (net.Conn, error) {
	if ctx == nil {
		panic("nil context") // as package net does
	}
	nw, ours := parseNetwork(networkName)
	if !ours {
		return cfg.Net.DialContext(ctx, networkName, address)
	}
	if deadline := earliest(cfg.Net.Deadline, cfg.Net.Timeout); !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	cfg.Net.Deadline, cfg.Net.Timeout = time.Time{}, 0

	d := &dialer{DialConfig: cfg, network: nw}
	ctx, d.trace = takeConnectTrace(ctx)
	addrs, err := d.plan(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: nw.name, Err: err}
	}
	if d.lease != nil {
		defer d.lease.hold()()
	}
	winner, err := d.race(ctx, addrs)
	if err != nil {
		return nil, err
	}
	conn, err := winner.finish(ctx)
	if err == nil && d.lease != nil {
		conn = d.lease.conn(conn)
	}
	return conn, err
}

func earliest(deadline time.Time, timeout time.Duration) time.Time {
	if end := time.Now().Add(timeout); timeout != 0 && (deadline.IsZero() || end.Before(deadline)) {
		return end
	}
	return deadline
}

// plan checks the options, and returns the addresses to dial.
func (d *dialer) plan(ctx context.Context, address string) ([]*net.TCPAddr, error) {
	excluded, err := d.check(d.network)
	if err != nil {
		return nil, err
	}
	if d.placement, err = d.place(d.network, excluded); err != nil {
		return nil, err
	}
	return d.candidates(ctx, address)
}

func (d *dialer) opError(addr *net.TCPAddr, err error) error {
	return &net.OpError{Op: "dial", Net: d.network.name, Source: d.Net.LocalAddr, Addr: addr, Err: err}
}

// race tries the first address's family, and after a head start the other one
// beside it (RFC 6555). The first family's error is the one reported.
func (d *dialer) race(ctx context.Context, addrs []*net.TCPAddr) (attempt, error) {
	first, second := partition(addrs, func(addr *net.TCPAddr) bool { return isIPv4(addr) == isIPv4(addrs[0]) })
	// On rdma and shm the winner would often be decided after the server has
	// accepted both.
	if len(second) == 0 || d.Net.FallbackDelay < 0 || d.network.kind != TCP {
		return d.inTurn(ctx, addrs)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var rival attempt
	firstFailed, rivalDone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(rivalDone)
		select {
		case <-ctx.Done():
			return
		case <-firstFailed:
		case <-time.After(cmp.Or(d.Net.FallbackDelay, defaultFallbackDelay)):
		}
		if rival, _ = d.inTurn(ctx, second); rival != nil {
			cancel()
		}
	}()
	winner, err := d.inTurn(ctx, first)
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
	return winner, nil
}

// inTurn tries each address with its share of the time, and reports the first error.
func (d *dialer) inTurn(ctx context.Context, addrs []*net.TCPAddr) (attempt, error) {
	var firstErr error
	for i, addr := range addrs {
		if err := contextError(ctx); err != nil {
			return nil, d.opError(addr, err)
		}
		reached, err := d.trace.around(d.network.name, addr, func() (attempt, error) {
			reached, err := d.reach(ctx, addr, len(addrs)-i)
			if err != nil {
				return nil, d.opError(addr, err)
			}
			return reached, nil
		})
		if err == nil {
			return reached, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, firstErr
}

func (d *dialer) reach(ctx context.Context, addr *net.TCPAddr, remaining int) (attempt, error) {
	if deadline, ok := ctx.Deadline(); ok && remaining > 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(remaining), minAddressShare))
		defer cancel()
	}
	if d.network.kind == TCP {
		return d.offer(ctx, addr)
	}
	return d.direct(ctx, addr)
}

type controlFunc func(ctx context.Context, network, address string, raw syscall.RawConn) error

// runControl calls whichever Control the program has set.
func (d *dialer) runControl(ctx context.Context, network, address string, raw syscall.RawConn) error {
	if d.Net.ControlContext != nil {
		return d.Net.ControlContext(ctx, network, address, raw)
	}
	return d.Net.Control(network, address, raw)
}

// dialKernel has package net dial addr and nothing else, with hook in place of
// the program's Control. Its error is bare.
func (d *dialer) dialKernel(ctx context.Context, addr, local *net.TCPAddr, hook controlFunc) (*net.TCPConn, error) {
	kernel := d.Net
	kernel.LocalAddr, kernel.FallbackDelay = nil, -1
	if local != nil {
		kernel.LocalAddr = local
	}
	kernel.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		if addr.IP.Equal(net.IPv6unspecified) && address != addr.String() {
			return errors.ErrUnsupported // net follows :: with 0.0.0.0, which has a turn of its own
		}
		return hook(ctx, network, address, raw)
	}
	conn, err := kernel.DialContext(ctx, d.network.tcp(), literal(addr))
	tcp, _ := conn.(*net.TCPConn)
	return tcp, bare(err)
}
