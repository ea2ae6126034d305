package anchortest

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// joinTimeout bounds each end's part in a join.
const joinTimeout = 2 * time.Second

// A join is a byte each way. As with the negotiation's proofs, the listening
// end attaches first, and the dialer may never learn of it.
var preamble = stream.Preamble{Sent: 1, Received: 1}

// A Door takes the paths that join the listening ends of connections.
type Door struct{ *stack.Listener }

// OpenDoor listens on addr until Close. find returns the connection that has a number.
func OpenDoor(on *stack.Stack, addr netip.AddrPort, cfg stack.ListenConfig, find func(number byte) *anchor.Conn) (Door, error) {
	cfg.Preamble = preamble
	listener, err := on.Listen(addr, cfg)
	if err != nil {
		return Door{}, err
	}
	go func() {
		for s, err := listener.Accept(); err == nil; s, err = listener.Accept() {
			go func() {
				if awaitByte(s) != nil || s.TryWrite([]byte{0}) == 0 || find(s.Tag()[0]).Attach(s) != nil {
					s.Reset()
				}
			}()
		}
	}()
	return Door{listener}, nil
}

// Dial returns a stream that the listening end of a connection has attached, or is about to.
func (d Door) Dial(from *stack.Stack, cfg stack.DialConfig, number byte) (*stream.Stream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), joinTimeout)
	defer cancel()
	cfg.Tag, cfg.Preamble = []byte{number}, preamble
	s, err := from.Dial(ctx, d.Addr().(*net.TCPAddr).AddrPort(), cfg)
	if err != nil {
		return nil, err
	}
	_ = s.SetWriteDeadline(time.Now().Add(joinTimeout)) // Attach sets its own
	if _, err = s.Write([]byte{0}); err == nil {
		err = awaitByte(s)
	}
	if err != nil {
		s.Reset()
		return nil, err
	}
	return s, nil
}

// Join gives conn, the dialing end, a new path.
func (d Door) Join(from *stack.Stack, cfg stack.DialConfig, number byte, conn *anchor.Conn) (*stream.Stream, error) {
	conn.Expect(true)
	defer conn.Expect(false)
	s, err := d.Dial(from, cfg, number)
	if err != nil {
		return nil, err
	}
	if err := conn.Attach(s); err != nil {
		s.Reset()
		return nil, err
	}
	return s, nil
}

func awaitByte(s *stream.Stream) error {
	_ = s.SetReadDeadline(time.Now().Add(joinTimeout))
	_, err := io.ReadFull(s, make([]byte, 1))
	return errors.Join(err, s.SetReadDeadline(time.Time{}))
}
