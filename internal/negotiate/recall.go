package negotiate

import (
	"context"
	"time"
)

func (o *offer) destination(kind Kind) destination {
	return destination{o.netns, kind, o.addrOn(kind, o.dst), o.Stream.Path.Device, o.Stream.Path.Port}
}

// recall returns the earlier failure that this dial would only repeat.
func (o *offer) recall(ctx context.Context, dst destination) (cause, bool) {
	if o.excluded[TCP] != nil {
		return cause{}, false
	}
	now, wait := time.Now(), o.wait(ctx)
	if c, ok := o.host.failures.recall(dst, wait, now); ok || dst.kind != RDMA || o.host.peers.answers(dst.host()) {
		return c, ok
	}
	if o.NegotiationTimeout == 0 {
		wait = min(wait, firstAnswerWait)
	}
	c, ok := o.host.failures.recall(dst.host(), wait, now)
	if ok {
		o.connected = o.host.peers.follow(dst.host())
	}
	return c, ok
}

// remember runs only once TCP has had an answer: an outage of the whole host
// says nothing about its transports.
func (o *offer) remember() {
	for _, c := range o.tried {
		dst := o.destination(c.kind)
		switch {
		case c.kind != RDMA || c.reason != ReasonUnanswered || c.waited == 0:
		case !o.host.peers.answers(dst.host()):
			dst = dst.host()
		case o.inquired:
			continue // it has answered since
		case c.waited >= firstAnswerWait:
			// One server may be stopped. The next port will show whether it is the host.
			o.host.peers.setAnswers(dst.host(), false)
		}
		o.host.failures.record(dst, c, time.Now())
	}
	if o.stream != nil {
		o.host.failures.forget(o.destination(o.kind))
	}
}
