//go:build !linux

package negotiate

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// Only Linux has a transport for paths, so nothing is ever offered here.

func checkMarkable(syscall.RawConn, bool) error { return errors.ErrUnsupported }

func setMark(syscall.RawConn, bool, mark) error { return errors.ErrUnsupported }

func clearMark(*net.TCPConn, bool) {}

func arrivalTTL(*net.TCPConn, bool) int { return 0 }

func peek(*net.TCPConn, []byte) (int, error) { return 0, errors.ErrUnsupported }

func isIdle(syscall.Conn) bool { return false }

func setKernelBacklog(*net.TCPListener, int) {}

func reusesPort(syscall.RawConn) bool { return false }

func isMultipath(syscall.RawConn) bool { return false }

func servesIPv6Only(syscall.RawConn) bool { return false }

func processNamespace() uint64 { return 0 }

func namespaceOf(syscall.RawConn) uint64 { return 0 }

func watchControl(_ syscall.RawConn, run func() error) (needsTCP, err error) { return nil, run() }

func inspectAdopted(syscall.RawConn) (needsTCP error) { return nil }

func onEmptySocket(func(uintptr) bool) (bool, error) { return false, errors.ErrUnsupported }

func ageOf(*net.TCPConn) time.Duration { return 0 }

func queuedAt(*net.TCPListener) int { return 0 }

func arrived(*net.TCPConn) (count int, ended bool) { return 0, true }

func isSevered(*net.TCPConn) bool { return false }

type invitation struct{}

func invite(*net.TCPConn) *invitation { return nil }

func (*invitation) withdraw() (answered bool) { return false }

func answerInvitation(*net.TCPConn, func() bool) *os.File { return nil }

func outlastGreeting(*net.TCPConn) {}

func underIPsec(*routes.Table, *net.TCPConn) bool { return false }
