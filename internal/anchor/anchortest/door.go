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
// end may take a path, and the dialer never learn of it.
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
				if awaitByte(s) != nil || find(s.Tag()[0]).Join(s, func() error { return answer(s) }) != nil {
					s.Reset()
				}
			}()
		}
	}()
	return Door{listener}, nil
}

// Dial returns a stream to the door, for the connection that has a number.
func (d Door) Dial(from *stack.Stack, cfg stack.DialConfig, number byte) (*stream.Stream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), joinTimeout)
	defer cancel()
	cfg.Tag, cfg.Preamble = []byte{number}, preamble
	return from.Dial(ctx, d.Addr().(*net.TCPAddr).AddrPort(), cfg)
}

// Prove is the dialing end's part in a join. The listening end then has the path, or is about to.
func Prove(s *stream.Stream) error {
	_ = s.SetWriteDeadline(time.Now().Add(joinTimeout)) // the connection sets its own
	if _, err := s.Write([]byte{0}); err != nil {
		return err
	}
	return awaitByte(s)
}

func answer(s *stream.Stream) error {
	if s.TryWrite([]byte{0}) == 0 {
		return io.ErrShortWrite
	}
	return nil
}

// Join gives conn, the dialing end, a new path.
func (d Door) Join(from *stack.Stack, cfg stack.DialConfig, number byte, conn *anchor.Conn) {
	s, err := d.Dial(from, cfg, number)
	if err == nil && conn.Join(s, func() error { return Prove(s) }) != nil {
		s.Reset()
	}
}

func awaitByte(s *stream.Stream) error {
	_ = s.SetReadDeadline(time.Now().Add(joinTimeout))
	_, err := io.ReadFull(s, make([]byte, 1))
	return errors.Join(err, s.SetReadDeadline(time.Time{}))
}
