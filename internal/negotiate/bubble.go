package negotiate

import (
	"cmp"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// The process's host cannot serve a testing/synctest bubble: its goroutines
// outlive the bubble, and may not touch the bubble's channels and timers.

const (
	errBubble     = restriction("a synctest bubble's clock would stand still")
	errBubbleRDMA = restriction("a synctest bubble cannot share the process's RDMA event channel")

	// bubbleWindow is the size that a window would grow to on a running clock.
	bubbleWindow = 4 << 20
)

// A placement is where one call of Dial or Listen runs.
type placement struct {
	host     *Host
	excluded exclusions
	// lease is set if the host is the call's own.
	lease *lease
}

// place checks the options, picks the host for a call, and fits o.Stream to it.
func (o *Options) place(nw network) (placement, error) {
	excluded, err := o.check(nw)
	if err != nil {
		return placement{}, err
	}
	processEnvironment().complete(o)
	o.Stream.Path.AvoidTCPPorts = nw.transport == TCP
	if o.Host != nil {
		return placement{host: o.Host, excluded: excluded}, nil
	}
	p := placement{host: Default(), excluded: excluded}
	switch {
	case !bubble.Inside():
		return p, nil
	case nw.transport == TCP && excluded[TCP] == nil:
		p.excluded = excluded.onlyTCP(errBubble)
		return p, nil
	case nw.transport == RDMA || excluded[SHM] != nil:
		return p, errBubbleRDMA
	}
	p.excluded[RDMA], o.ShmDir = errBubbleRDMA, ""
	o.Stream.SpinTime, o.Stream.ReadBuffer = -1, cmp.Or(o.Stream.ReadBuffer, bubbleWindow)
	p.host = processEnvironment().newHost()
	p.lease = &lease{host: p.host}
	return p, nil
}

// A lease closes a host along with its last user.
type lease struct {
	host  *Host
	users atomic.Int64
}

// hold adds a user. release may be called twice.
func (l *lease) hold() (release func()) {
	l.users.Add(1)
	return sync.OnceFunc(func() {
		if l.users.Add(-1) == 0 {
			_ = l.host.Close()
		}
	})
}

// conn makes a connection of the host one of its users.
func (l *lease) conn(conn net.Conn) net.Conn {
	release := l.hold()
	if held, ok := conn.(*holdingConn); ok {
		return &holdingConn{held.Conn, held.tcp, func() { held.release(); release() }}
	}
	return &holdingConn{bareStream(conn), nil, release}
}

// listener makes a listener of the host one of its users. l may be nil.
func (l *lease) listener(ln timedListener) net.Listener {
	if l == nil {
		return ln
	}
	leased := &leasedListener{ln, l, l.hold()}
	if socket, ok := ln.(SocketListener); ok {
		return &leasedSocketListener{leased, socket}
	}
	return leased
}

type leasedSocketListener struct {
	*leasedListener
	socket SocketListener
}

func (l *leasedSocketListener) SyscallConn() (syscall.RawConn, error) { return l.socket.SyscallConn() }
func (l *leasedSocketListener) File() (*os.File, error)               { return l.socket.File() }

type leasedListener struct {
	timedListener
	lease   *lease
	release func()
}

func (l *leasedListener) Accept() (net.Conn, error) {
	defer l.lease.hold()() // Close may come between the two calls below
	conn, err := l.timedListener.Accept()
	if err != nil {
		return nil, err
	}
	return l.lease.conn(conn), nil
}

func (l *leasedListener) Close() error {
	defer l.release()
	return l.timedListener.Close()
}
