package negotiate

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"time"
)

// finish switches to the offered stream if the TCP peer proves that it holds
// the other end, and otherwise settles for TCP.
func (a *attempt) finish(ctx context.Context) (net.Conn, error) {
	var proof *proofReader
	if a.stream != nil {
		wait := a.startWait(ctx)
		defer wait.cancel()
		var err error
		if proof, err = a.confirm(wait); err == nil {
			a.remember()
			return a.switchOver(ctx), nil
		}
		if fatal := cmp.Or(contextError(ctx), a.tcpErr); fatal != nil {
			a.abandon()
			return nil, a.opError(a.addr, fatal)
		}
		c := causeOfUnproven(a.transport, "whoever took the offer did not prove to be the TCP peer", err)
		c.waited = wait.waitedInVain(err)
		a.withdraw(c)
	}
	a.remember()
	if a.excluded[TCP] != nil {
		a.abandon()
		return nil, a.opError(a.addr, a.why.forbidden(a.excluded[TCP]))
	}
	// A copy, since a.why would keep the attempt, and so the connection, for ever.
	a.host.recordFallback(a.tcp, &Fallback{a.why.causes})
	if proof != nil && !proof.settled {
		return &lateProofConn{tcpMethods: a.tcp, proof: proof}, nil
	}
	return a.tcp, nil
}

// confirm runs the exchange up to the echo of the nonce, which commits both
// ends. It returns a reader as soon as a proof may be on its way.
func (a *attempt) confirm(ctx context.Context) (*proofReader, error) {
	if flowOf(addrPortOf(a.tcp.LocalAddr()), addrPortOf(a.tcp.RemoteAddr())) != a.offered.flow {
		return nil, errors.New("the TCP connection took another route than was offered")
	}
	defer interruptWhenDone(ctx, a.stream, a.tcp)()

	if err := expect(a.stream, msgMatched); err != nil {
		return nil, err
	}
	if a.protected {
		if send(a.stream, msgIPsec) == nil {
			_, _ = a.stream.Read(make([]byte, 1)) // the listener resets it once it has heard
		}
		return nil, errIPsec
	}
	proof := &proofReader{tcp: a.tcp, marker: a.offered.marker}
	if err := send(a.stream, msgProve); err != nil {
		return proof, err
	}
	if err := bare(proof.settle()); err != nil {
		if !isTimeout(err) {
			a.tcpErr = err
		}
		return proof, err
	}
	if proof.taken == 0 {
		return proof, errors.New("the TCP peer sent no proof")
	}
	nonce, ok := bytes.CutPrefix(proof.buf[:proof.taken],
		proofPrefix(a.offered.marker, a.transport, a.stream.LocalAddr(), a.stream.RemoteAddr()))
	if !ok || len(nonce) != nonceSize {
		return proof, errors.New("the proof is for another stream")
	}
	return proof, send(a.stream, nonce...)
}

// switchOver waits for the listener to queue the connection, which it shows by
// resetting TCP, so that Accept sees dials in their order. The choice is made
// already, whatever ends the wait.
func (a *attempt) switchOver(ctx context.Context) net.Conn {
	wait := a.startWait(ctx)
	defer wait.cancel()
	stop := interruptWhenDone(wait, a.tcp)
	_, _ = a.tcp.Read(make([]byte, 1))
	stop()
	copyAddrs(a.stream, a.network, a.tcp)
	reset(a.tcp)
	return holdPort(a.stream, a.port)
}

// interruptWhenDone fails calls on conns once ctx ends. After stop has returned
// they have no deadline.
func interruptWhenDone(ctx context.Context, conns ...net.Conn) (stop func()) {
	setDeadline := func(t time.Time) {
		for _, conn := range conns {
			_ = conn.SetDeadline(t)
		}
	}
	interrupted := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		setDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	return func() {
		if !cancel() {
			<-interrupted
			setDeadline(time.Time{})
		}
	}
}
