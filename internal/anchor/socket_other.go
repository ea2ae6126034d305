//go:build !linux

package anchor

import (
	"errors"
	"net"
)

// NewSocket fails, since only Linux has paths.
func NewSocket(*net.TCPConn) (Socket, error) { return nil, errors.ErrUnsupported }
