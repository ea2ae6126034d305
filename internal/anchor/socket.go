package anchor

import (
	"errors"
	"net"
	"os"
	"time"
)

// ErrWouldBlock is what a Socket gives in place of waiting.
var ErrWouldBlock = errors.New("the socket is not ready")

// A Socket is an anchor. Its own methods never block, but for Close, and must
// not overlap. Their errors are bare.
type Socket interface {
	Options
	// Watch reports each change until Close, from a goroutine that must not be kept waiting.
	Watch(report func(Events)) error
	// Read gives io.EOF after the peer's FIN, and also after an error has been reported.
	Read(p []byte) (int, error)
	// Peek is Read, but leaves the bytes there.
	Peek(p []byte) (int, error)
	Write(p []byte) (int, error)
	CloseWrite() error
	// TakeError returns the failure that no call has reported yet.
	TakeError() error
	// Unacknowledged counts the bytes written that the peer's TCP may lack, and a FIN.
	Unacknowledged() int
	// Guard makes Close, or the process's exit, reset the connection whatever the linger.
	Guard(on bool)
	Linger() int
	SetLinger(sec int) error
	Close() error

	// Control runs f with the descriptor. It alone may overlap the other methods.
	Control(f func(fd uintptr)) error
	// RecheckLinger follows a Control, which may have set it.
	RecheckLinger()
	Traffic() Traffic
	File() (*os.File, error)
	// IsCopied reports whether the process has another descriptor for it. That is slow.
	IsCopied() bool
	// Abort resets the connection now, for every descriptor.
	Abort()
	// MakeRoom grows the receive buffer for n bytes, as far as the host allows.
	MakeRoom(n int)
}

// Traffic is the kernel's count of the bytes that anybody has taken from a socket,
// and given to it. Only its changes have a meaning.
type Traffic struct {
	Read, Written int64
	// Over says that the connection has ended. Read may then count the peer's FIN.
	Over bool
}

// Options are the methods that a Socket has from its *net.TCPConn.
type Options interface {
	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	SetNoDelay(noDelay bool) error
	SetKeepAlivePeriod(d time.Duration) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// Events are what has happened to a Socket. Each means that Write may succeed.
type Events struct {
	Readable bool
	// HungUp is the peer's FIN, or a failure.
	HungUp, Failed bool
}
