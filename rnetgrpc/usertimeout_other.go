//go:build !linux

package rnetgrpc

import (
	"net"
	"time"
)

// Only Linux has TCP_USER_TIMEOUT.
func setUserTimeout(net.Conn, time.Duration) {}
