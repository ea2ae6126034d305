//go:build !linux

package anchor

import (
	"errors"
	"net"
)

// NewSocket fails, since only Linux has paths.
func NewSocket(*net.TCPConn) (Socket, error) { return nil, errors.ErrUnsupported }

func newStandIn() (*standIn, error) { return nil, errors.ErrUnsupported }

func (*standIn) give([]byte) int { return 0 }
func (*standIn) unread() int     { return 0 }
func (*standIn) finish(bool)     {}
func (*standIn) refuseWrites()   {}
func (*standIn) written() []byte { return nil }
func (*standIn) discardUnread()  {}
func (*standIn) isAsNew() bool   { return false }
func (*standIn) close()          {}

func openBlank() (int, error) { return 0, errors.ErrUnsupported }
func closeDescriptor(int)     {}
