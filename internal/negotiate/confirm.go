package negotiate

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"time"
)

// finish switches to the announced stream if the TCP peer proves that it holds
// the other end, and otherwise settles for TCP.
func (o *offer) finish(ctx context.Context) (net.Conn, error) {
	var proof *proofReader
	if o.stream != nil {
		step := o.step(ctx)
		defer step.cancel()
		var err error
		if proof, err = o.confirm(step); err == nil {
			o.remember()
			return o.switchOver(ctx), nil
		}
		if fatal := cmp.Or(contextError(ctx), o.tcpErr); fatal != nil {
			o.abandon()
			return nil, o.opError(o.addr, fatal)
		}
		c := causeOfUnproven(o.kind, "whoever took the offer did not prove to be the TCP peer", err)
		c.waited = step.spent(err)
		o.withdraw(c)
	}
	o.remember()
	if o.excluded[TCP] != nil {
		o.abandon()
		return nil, o.opError(o.addr, o.why.forbidden(o.excluded[TCP]))
	}
	// A copy, since o.why would keep o, and so the connection, alive for ever.
	o.host.recordFallback(o.tcp, &Fallback{o.why.causes})
	if proof != nil && !proof.settled {
		return &lateProofConn{tcpMethods: o.tcp, proof: proof}, nil
	}
	return o.tcp, nil
}

// confirm runs the exchange up to the echo of the nonce, which commits both
// ends. It returns a reader as soon as a proof may be on its way.
func (o *offer) confirm(ctx context.Context) (*proofReader, error) {
	if flowOf(addrPortOf(o.tcp.LocalAddr()), addrPortOf(o.tcp.RemoteAddr())) != o.announced.flow {
		return nil, errors.New("the TCP connection took another route than was announced")
	}
	defer interruptWhenDone(ctx, o.stream, o.tcp)()

	if err := expect(o.stream, msgMatched); err != nil {
		return nil, err
	}
	if o.protected {
		if send(o.stream, msgIPsec) == nil {
			_, _ = o.stream.Read(make([]byte, 1)) // the listener resets it once it has heard
		}
		return nil, errIPsec
	}
	proof := &proofReader{tcp: o.tcp, marker: o.announced.marker}
	if err := send(o.stream, msgProve); err != nil {
		return proof, err
	}
	if err := bare(proof.settle()); err != nil {
		if !isTimeout(err) {
			o.tcpErr = err
		}
		return proof, err
	}
	if proof.taken == 0 {
		return proof, errors.New("the TCP peer sent no proof")
	}
	nonce, ok := bytes.CutPrefix(proof.buf[:proof.taken],
		proofPrefix(o.announced.marker, o.kind, o.stream.LocalAddr(), o.stream.RemoteAddr()))
	if !ok || len(nonce) != nonceSize {
		return proof, errors.New("the proof is for another stream")
	}
	return proof, send(o.stream, nonce...)
}

// switchOver waits for the listener to queue the connection, which it shows by
// resetting TCP, so that Accept sees dials in their order. The choice is made
// already, whatever ends the wait.
func (o *offer) switchOver(ctx context.Context) net.Conn {
	step := o.step(ctx)
	defer step.cancel()
	stop := interruptWhenDone(step, o.tcp)
	_, _ = o.tcp.Read(make([]byte, 1))
	stop()
	takeAddrs(o.stream, o.network, o.tcp)
	reset(o.tcp)
	return holdPort(o.stream, o.port)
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
