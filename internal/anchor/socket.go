package anchor

import (
	"errors"
	"net"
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
