package rsock

import (
	"net"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
)

// A Listener accepts streams on every device that its address covers. It
// completes handshakes on its own, so a dialer never waits for Accept.
type Listener stack.Listener

var _ net.Listener = (*Listener)(nil)

func (l *Listener) engine() *stack.Listener { return (*stack.Listener)(l) }

// Accept is [Listener.AcceptConn] for the net.Listener interface.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for the next connection. It fails only when the listener is
// closed or its deadline passes.
func (l *Listener) AcceptConn() (*Conn, error) {
	s, err := l.engine().Accept()
	if err != nil {
		return nil, err
	}
	return (*Conn)(s.HandOver()), nil
}

// Addr returns a *net.TCPAddr, which callers must not change.
func (l *Listener) Addr() net.Addr { return l.engine().Addr() }

// SetDeadline sets the deadline for Accept, calls already blocked too.
func (l *Listener) SetDeadline(t time.Time) error { return l.engine().SetDeadline(t) }

// Close frees the port and resets the connections that Accept has not returned.
// The collector does the same for a listener that the program has dropped.
func (l *Listener) Close() error { return l.engine().Close() }
