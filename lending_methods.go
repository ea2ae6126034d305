package rnet

import (
	"errors"
	"fmt"
	"net"
	"time"
)

func (c *LendingConn) lacks(op, method string) error {
	err := fmt.Errorf("%T has no %s: %w", c.NetConn(), method, errors.ErrUnsupported)
	return &net.OpError{Op: op, Net: c.LocalAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// CloseRead is that of the connection that was wrapped.
func (c *LendingConn) CloseRead() error {
	if conn, ok := c.NetConn().(interface{ CloseRead() error }); ok {
		return conn.CloseRead()
	}
	return c.lacks("close", "CloseRead")
}

// CloseWrite is that of the connection that was wrapped.
func (c *LendingConn) CloseWrite() error {
	if conn, ok := c.NetConn().(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return c.lacks("close", "CloseWrite")
}

// SetNoDelay is that of the connection that was wrapped.
func (c *LendingConn) SetNoDelay(noDelay bool) error {
	if conn, ok := c.NetConn().(interface{ SetNoDelay(bool) error }); ok {
		return conn.SetNoDelay(noDelay)
	}
	return c.lacks("set", "SetNoDelay")
}

// SetKeepAlive is that of the connection that was wrapped.
func (c *LendingConn) SetKeepAlive(keepalive bool) error {
	if conn, ok := c.NetConn().(interface{ SetKeepAlive(bool) error }); ok {
		return conn.SetKeepAlive(keepalive)
	}
	return c.lacks("set", "SetKeepAlive")
}

// SetKeepAlivePeriod is that of the connection that was wrapped.
func (c *LendingConn) SetKeepAlivePeriod(d time.Duration) error {
	if conn, ok := c.NetConn().(interface{ SetKeepAlivePeriod(time.Duration) error }); ok {
		return conn.SetKeepAlivePeriod(d)
	}
	return c.lacks("set", "SetKeepAlivePeriod")
}

// SetKeepAliveConfig is that of the connection that was wrapped.
func (c *LendingConn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	if conn, ok := c.NetConn().(interface {
		SetKeepAliveConfig(net.KeepAliveConfig) error
	}); ok {
		return conn.SetKeepAliveConfig(config)
	}
	return c.lacks("set", "SetKeepAliveConfig")
}

// SetLinger is that of the connection that was wrapped.
func (c *LendingConn) SetLinger(sec int) error {
	if conn, ok := c.NetConn().(interface{ SetLinger(int) error }); ok {
		return conn.SetLinger(sec)
	}
	return c.lacks("set", "SetLinger")
}

// SetReadBuffer is that of the connection that was wrapped.
func (c *LendingConn) SetReadBuffer(bytes int) error {
	if conn, ok := c.NetConn().(interface{ SetReadBuffer(int) error }); ok {
		return conn.SetReadBuffer(bytes)
	}
	return c.lacks("set", "SetReadBuffer")
}

// SetWriteBuffer is that of the connection that was wrapped.
func (c *LendingConn) SetWriteBuffer(bytes int) error {
	if conn, ok := c.NetConn().(interface{ SetWriteBuffer(int) error }); ok {
		return conn.SetWriteBuffer(bytes)
	}
	return c.lacks("set", "SetWriteBuffer")
}
