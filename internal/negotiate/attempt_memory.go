package negotiate

import (
	"context"
	"time"
)

func (a *attempt) destination(transport Transport) destination {
	return destination{a.netns, transport, a.addrOn(transport, a.dst), a.Stream.Path.Device, a.Stream.Path.Port}
}

// recall returns the earlier failure that this dial would only repeat.
func (a *attempt) recall(ctx context.Context, dst destination) (cause, bool) {
	if a.excluded[TCP] != nil {
		return cause{}, false
	}
	now, wait := time.Now(), a.waitLimit(ctx)
	if c, ok := a.host.failures.recall(dst, wait, now); ok || dst.transport != RDMA || a.host.rdmaHosts.answers(dst.host()) {
		return c, ok
	}
	if a.NegotiationTimeout == 0 {
		wait = min(wait, firstAnswerWait)
	}
	c, ok := a.host.failures.recall(dst.host(), wait, now)
	if ok {
		a.connected = a.host.rdmaHosts.trackDial(dst.host())
	}
	return c, ok
}

// remember runs only once TCP has had an answer: an outage of the whole host
// says nothing about its transports.
func (a *attempt) remember() {
	for _, c := range a.tried {
		dst := a.destination(c.transport)
		switch {
		case c.transport != RDMA || c.reason != ReasonUnanswered || c.waited == 0:
		case !a.host.rdmaHosts.answers(dst.host()):
			dst = dst.host()
		case a.probed:
			continue // it has answered since
		case c.waited >= firstAnswerWait:
			// One server may be stopped. The next port will show whether it is the host.
			a.host.rdmaHosts.setAnswers(dst.host(), false)
		}
		a.host.failures.record(dst, c, time.Now())
	}
	if a.stream != nil {
		a.host.failures.forget(a.destination(a.mark.transport))
	}
}
