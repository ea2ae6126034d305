package negotiate

import (
	"context"
	"crypto/hmac"
	"errors"
	"io"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

// What each end sends and receives on a stream that joins with no check.
var (
	dialerPreamble   = stream.Preamble{Sent: requestSize, Received: macSize}
	listenerPreamble = stream.Preamble{Sent: macSize, Received: requestSize}
)

var errWrongProof = errors.New("its proof is for another connection or another stream")

// join is the dialer's part in making s a path of the connection that has the secret.
func join(ctx context.Context, s *stream.Stream, transport Transport, key *secret, serial uint32, asked terms) error {
	defer interruptWhenDone(ctx, s)()
	b := binding{transport, addrPortOf(s.Names().Local), addrPortOf(s.Names().Remote), serial, asked}
	if asked&termCheck != 0 {
		s.ExtendPreamble(stream.Preamble{Sent: checkSize + 1, Received: checkSize})
	}
	if _, err := s.Write(key.request(b)); err != nil {
		return err
	}
	if asked&termIPsec != 0 {
		_ = s.Close() // which delivers the request
		return errIPsec
	}
	if asked&termCheck != 0 {
		if err := checkAsDialer(s); err != nil {
			return err
		}
	}
	proof := make([]byte, macSize)
	if _, err := io.ReadFull(s, proof); err != nil {
		return err
	}
	if !hmac.Equal(proof, key.prove(listenerRole, b)) {
		return errWrongProof
	}
	return nil
}

// A joinRequest is what a listener has read from a stream, and not yet believed.
type joinRequest struct {
	binding
	id  [idSize]byte
	raw []byte
}

func readRequest(s *stream.Stream, transport Transport, serial uint32) (joinRequest, error) {
	return decodeRequest(s, binding{transport: transport, dialer: addrPortOf(s.Names().Remote), listener: addrPortOf(s.Names().Local), serial: serial})
}

// decodeRequest completes b with the request's terms.
func decodeRequest(r io.Reader, b binding) (joinRequest, error) {
	raw := make([]byte, requestSize)
	_, err := io.ReadFull(r, raw)
	b.terms = terms(raw[0])
	return joinRequest{b, [idSize]byte(raw[1:]), raw}, err
}

func (r joinRequest) proves(key *secret) bool { return hmac.Equal(r.raw, key.request(r.binding)) }

// check runs the checked transfers, if the dialer has asked for them. It does so
// for a request that proves nothing too: the fault may be what has spoiled it.
func (r joinRequest) check(s *stream.Stream) error {
	if r.terms&termCheck == 0 {
		return nil
	}
	s.ExtendPreamble(stream.Preamble{Sent: checkSize, Received: checkSize + 1})
	return checkAsListener(s)
}

// answer sends the listener's proof. It does not wait, so its caller may hold a lock.
func (r joinRequest) answer(s *stream.Stream, key *secret) error {
	if s.TryWrite(key.prove(listenerRole, r.binding)) < macSize {
		return errors.New("the stream has no room for the proof")
	}
	return nil
}

type deadliner interface{ SetDeadline(t time.Time) error }

// interruptWhenDone fails calls on conn once ctx ends. After stop has returned
// it has no deadline.
func interruptWhenDone(ctx context.Context, conn deadliner) (stop func()) {
	interrupted := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		_ = conn.SetDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	return func() {
		if !cancel() {
			<-interrupted
			_ = conn.SetDeadline(time.Time{})
		}
	}
}
