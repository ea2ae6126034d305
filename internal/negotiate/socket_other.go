//go:build !linux

package negotiate

import (
	"errors"
	"net"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// Only Linux has a transport to switch to, so nothing is ever announced here.

type reservedPort struct{ number uint16 }

func reservePort(bool) (*reservedPort, error) { return nil, errors.ErrUnsupported }

func (*reservedPort) release() {}

func sharePort(syscall.RawConn) error { return errors.ErrUnsupported }

func peek(*net.TCPConn, []byte) (int, error) { return 0, errors.ErrUnsupported }

func silent(*net.TCPConn) bool { return false }

func setKernelBacklog(*net.TCPListener, int) {}

func reusesPort(*net.TCPListener) bool { return false }

func servesIPv6Only(*net.TCPListener) bool { return false }

func (*reservedPort) lendTo(syscall.RawConn) error { return errors.ErrUnsupported }

func namespaceOf(syscall.RawConn) uint64 { return 0 }

func watchControl(_ syscall.RawConn, run func() error) (pinned, err error) { return nil, run() }

func outlastProof(*net.TCPConn, [markerSize]byte) {}

func underIPsec(*routes.Table, *net.TCPConn) bool { return false }
