package ibvtest

import (
	"bytes"

	"github.com/rsock-go/rnet/ibv"
)

// The sizes at which InfiniBand delivers private data.
const (
	requestDataSize = 56
	acceptDataSize  = 196
	rejectDataSize  = 148
)

func (e *endpoint) padded(data []byte, size int) []byte {
	if e.dev.adapter.iWARP {
		return bytes.Clone(data)
	}
	padded := make([]byte, size)
	copy(padded, data)
	return padded
}

func (e *endpoint) linked() bool {
	return e.port.carries() && e.far.carries() && e.dev.adapter.iWARP == e.far.adapter.iWARP &&
		!e.dev.dead && (e.peer == nil || !e.peer.dev.dead)
}

// send carries a connection manager's message. Over a broken link it is tried
// once more after the timeout, and then both ends give up.
func (e *endpoint) send(line *fifo[func()], arrive func()) {
	e.f.inOrder(line, func() {
		if e.linked() {
			arrive()
			return
		}
		e.f.timeouts.after(e.f.cfg.RetryTimeout, func() {
			if e.linked() {
				arrive()
				return
			}
			e.giveUpIfCutOff()
			if e.peer != nil {
				e.peer.giveUpIfCutOff()
			}
		})
	})
}

// giveUpIfCutOff ends a wait for an answer that cannot come.
func (e *endpoint) giveUpIfCutOff() {
	unreachable := ibv.Event{Type: ibv.EventUnreachable}
	switch {
	case e.linked() || e.dev.dead:
	case e.state == connecting:
		e.finishConnect(&ibv.EventError{Event: unreachable})
	case e.hungUp:
		e.onDisconnect()
	case e.state == accepted:
		e.state = abandoned
		e.emit(unreachable)
	}
}

func (e *endpoint) emit(event ibv.Event) { e.dev.host.emit(e.params.OnEvent, event) }

func (e *endpoint) emitLater(event ibv.Event) { e.f.inOrder(&e.inbox, func() { e.emit(event) }) }

// requestArrives hands the dialer's request to the listener, if there is one.
func (e *endpoint) requestArrives() {
	l := e.far.adapter.host.listenerFor(e.remote)
	if l == nil || !e.far.on(l.opts.Path) || e.far.refusal(l.addr, l.opts) != nil || len(l.requests) >= l.opts.Backlog {
		e.f.later(func() { e.onReject(e.padded(nil, rejectDataSize)) })
		return
	}
	e.peer = newEndpoint(e.far, e.port, e.remote, e.local)
	e.peer.peer, e.peer.request = e, e.padded(e.params.PrivateData, requestDataSize)
	l.requests = append(l.requests, e.peer)
	l.changed.Broadcast()
}

func (e *endpoint) reject(privateData []byte) {
	e.state = abandoned
	data := e.padded(privateData, rejectDataSize)
	e.send(&e.peer.inbox, func() { e.peer.onReject(data) })
}

func (e *endpoint) onReject(data []byte) {
	switch e.state {
	case connecting:
		e.finishConnect(&ibv.RejectError{PrivateData: data})
	case accepted:
		e.state = abandoned
		e.emit(ibv.Event{Type: ibv.EventRejected})
	}
}

func (e *endpoint) finishConnect(err error) {
	e.state, e.err = connected, err
	if err != nil {
		e.state = abandoned
	}
	e.changed.Broadcast()
}

// joinQPs takes this end's QP to RTS on the terms that both ends gave.
func (e *endpoint) joinQPs() {
	q := e.qp
	q.peer, q.peerNum, q.mtu = e.peer.qp, e.peer.qp.num, 4096
	q.access = ibv.AccessRemoteWrite | ibv.AccessRemoteRead | ibv.AccessRemoteAtomic
	q.initiatorDepth, q.responderDepth = e.params.InitiatorDepth, e.params.ResponderDepth
	q.rnrDelay, q.retryTimeout = e.params.RNRDelay, e.f.cfg.RetryTimeout
	if !e.dev.adapter.iWARP {
		q.rnrRetry = e.peer.params.RNRRetry
	}
	q.state = ibv.StateReadyToSend
}

func (e *endpoint) onAccept() {
	if e.state == connecting && e.qp.failed() {
		e.finishConnect(&ibv.EventError{Event: ibv.Event{Type: ibv.EventConnectError}})
	}
	if e.state != connecting {
		e.send(&e.peer.inbox, func() { e.peer.onReject(nil) })
		return
	}
	e.answer = e.padded(e.peer.params.PrivateData, acceptDataSize)
	e.joinQPs()
	e.finishConnect(nil)
	e.send(&e.peer.inbox, e.peer.onConfirm)
	if e.heardHangUp {
		e.emit(ibv.Event{Type: ibv.EventDisconnected})
	}
}

func (e *endpoint) onConfirm() {
	if e.state == accepted && !e.heardHangUp {
		e.state = connected
		e.emit(ibv.Event{Type: ibv.EventEstablished})
	}
}

// hangUp tells the peer, once, that the connection is over. While an iWARP
// socket drains it does nothing, and is called again at the end.
func (e *endpoint) hangUp() {
	if e.state != accepted && e.state != connected || e.hungUp || e.qp.socket.len > 0 {
		return
	}
	e.hungUp = true
	e.send(&e.peer.inbox, e.peer.onDisconnect)
}

func (e *endpoint) onDisconnect() {
	if e.heardHangUp {
		return
	}
	// A dialer whose answer an outage held back reports this when that arrives.
	e.heardHangUp = true
	if e.state == accepted || e.state == connected {
		if e.dev.adapter.iWARP {
			// The QP ends with its TCP connection, and the event may come later.
			e.qp.enterError()
			e.emitLater(ibv.Event{Type: ibv.EventDisconnected})
			return
		}
		e.emit(ibv.Event{Type: ibv.EventDisconnected})
	}
}
