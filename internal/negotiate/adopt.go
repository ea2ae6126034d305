package negotiate

import (
	"fmt"
	"net"
	"reflect"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/rsock"
)

// Adopt is [Listen] on network tcp for a socket that listens already. It returns a
// listener of ours, or of another network, as it is. After an error ln is still
// the caller's.
func Adopt(ln net.Listener, cfg ListenConfig) (net.Listener, error) {
	nw, _ := parseNetwork("tcp")
	if value := reflect.ValueOf(ln); ln == nil || value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, listenError(nw, nil, syscall.EINVAL) // as from a nil *net.TCPListener
	}
	switch ln := ln.(type) {
	case *net.TCPListener:
		return adopt(ln, nw, cfg)
	case *listenerHandle:
		return unlessClosed(ln, ln.listener.tcp, nw)
	case *kernelListener:
		return unlessClosed(ln, ln.SocketListener, nw)
	case *leasedListener, *leasedSocketListener, *rsock.Listener:
		return ln, nil
	}
	if _, isTCP := ln.Addr().(*net.TCPAddr); isTCP {
		return nil, listenError(nw, ln.Addr(), fmt.Errorf("cannot adopt a %T: adopt the *net.TCPListener, and then wrap that", ln))
	}
	return ln, nil
}

func unlessClosed(ln net.Listener, socket syscall.Conn, nw network) (net.Listener, error) {
	open := false
	if control(socket, func(int) { open = true }); !open {
		return nil, listenError(nw, ln.Addr(), net.ErrClosed)
	}
	return ln, nil
}

func adopt(tcp *net.TCPListener, nw network, cfg ListenConfig) (net.Listener, error) {
	raw, err := tcp.SyscallConn()
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	at, err := cfg.place(nw)
	if err == nil {
		err = tcp.SetDeadline(time.Time{}) // which fails if it is closed
	}
	if err != nil {
		return nil, listenError(nw, tcp.Addr(), err)
	}
	if at.lease != nil {
		defer at.lease.hold()()
	}
	cfg.keepAlive = keepAliveOf(&cfg.Net)
	l := newListener(at.host, nw, cfg, at.excluded[TCP] == nil)
	l.reusesPort = reusesPort(raw)
	l.shared.Store(true)
	l.bindStreams(addrPortOf(tcp.Addr()), servesIPv6Only(raw), at.excluded.onlyTCP(inspectAdopted(raw)))
	ln, err := l.serve(tcp, at.excluded)
	if err != nil {
		return nil, err
	}
	return at.lease.listener(ln), nil
}

// keepAliveOf reads the two fields as package net does. It returns nil if neither is set.
func keepAliveOf(kernel *net.ListenConfig) *net.KeepAliveConfig {
	switch {
	case kernel.KeepAliveConfig.Enable:
		return new(kernel.KeepAliveConfig)
	case kernel.KeepAlive > 0:
		return &net.KeepAliveConfig{Enable: true, Idle: kernel.KeepAlive}
	case kernel.KeepAlive < 0:
		return &net.KeepAliveConfig{Idle: -1, Interval: -1, Count: -1}
	}
	return nil
}

// tune gives an accepted connection the options that its listener's socket does not.
func (c *ListenConfig) tune(tcp *net.TCPConn) {
	if c.keepAlive != nil {
		_ = tcp.SetKeepAliveConfig(*c.keepAlive) // package net drops the error too
	}
}
