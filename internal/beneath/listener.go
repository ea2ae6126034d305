package beneath

import (
	"context"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/negotiate"
)

type listener = negotiate.SocketListener

// A Listener takes the calls of a *net.TCPListener. Its loss closes the listener.
type Listener struct{ current atomic.Pointer[listener] }

func newListener(ln net.Listener, err error) (*Listener, error) {
	if err != nil {
		return nil, bare(err)
	}
	l := new(Listener)
	l.current.Store(new(ln.(listener)))
	return l, nil
}

func (l *Listener) listener() listener { return *l.current.Load() }

// Listen listens on one address. bind makes the kernel's listener with the given
// control in place of lc's. It may be called again, if the port that the kernel has
// picked is taken on another transport.
func Listen(ctx context.Context, network, address string, lc *net.ListenConfig,
	bind func(control func(network, address string, raw syscall.RawConn) error) (*net.TCPListener, error),
) (*Listener, error) {
	return newListener(negotiate.Listen(ctx, network, address, negotiate.ListenConfig{
		Options: options(lc.KeepAlive, lc.KeepAliveConfig),
		Net:     *lc,
		Bind: func(_ context.Context, kernel *net.ListenConfig, _, _ string) (net.Listener, error) {
			tcp, err := bind(kernel.Control)
			if err != nil {
				return nil, err
			}
			return tcp, nil
		},
	}))
}

// Adopt takes over a listener that was made elsewhere. After an error that is still the caller's.
func Adopt(tcp *net.TCPListener) (*Listener, error) {
	return newListener(negotiate.Adopt(tcp, negotiate.ListenConfig{}))
}

// Accept returns what [Dial] does.
func (l *Listener) Accept() (*net.TCPConn, *Conn, error) { return sorted(l.listener().Accept()) }

func (l *Listener) Close() error                  { return bare(l.listener().Close()) }
func (l *Listener) SetDeadline(t time.Time) error { return bare(l.listener().SetDeadline(t)) }

func (l *Listener) File() (*os.File, error) {
	f, err := l.listener().File()
	return f, bare(err)
}

func (l *Listener) Control(f func(fd uintptr)) error {
	raw, err := l.listener().SyscallConn()
	if err == nil {
		err = raw.Control(f)
	}
	return bare(err)
}

// YieldToLibrary makes the listener plain if it is the library that has asked for its
// socket, as rnet.Adopt does first. Else both would greet a client. reopen makes a
// kernel's listener of the socket.
func (l *Listener) YieldToLibrary(reopen func(*os.File) (*net.TCPListener, error)) error {
	ours := l.listener()
	if _, plain := ours.(*net.TCPListener); plain || !calledByLibrary() {
		return nil
	}
	f, err := ours.File()
	if err != nil {
		return bare(err)
	}
	defer f.Close()
	_ = ours.Close() // f keeps the socket listening
	plain, err := reopen(f)
	if err == nil {
		l.current.Store(new(listener(plain)))
	}
	return err
}
