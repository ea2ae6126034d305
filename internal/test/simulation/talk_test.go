package simulation

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/rsock"
)

const (
	// promptClose is under the second after which Close stops waiting, so an
	// undisturbed Close that needed its timer is a failure.
	promptClose = 900 * time.Millisecond
	// boundedClose covers a Close whose peer makes slow progress and then none.
	boundedClose = 10 * time.Second
)

// A talk is one connection as it is played.
type talk struct {
	world   *world
	number  int
	plan    talkPlan
	faults  []fault
	ends    [2]*end
	dialErr error
}

func (w *world) newTalk(plan talkPlan, faults []fault) *talk {
	t := &talk{world: w, number: len(w.talks), plan: plan, faults: faults}
	for i := range t.ends {
		t.ends[i] = &end{talk: t, plan: plan.ends[i]}
	}
	t.ends[0].peer, t.ends[1].peer = t.ends[1], t.ends[0]
	w.talks = append(w.talks, t)
	return t
}

func (t *talk) errorf(format string, args ...any) {
	t.world.t.Errorf("connection %d: %s", t.number, fmt.Sprintf(format, args...))
}

func (t *talk) dial() {
	time.Sleep(t.plan.start)
	ctx := t.world.t.Context()
	if t.plan.dialLimit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, t.plan.dialLimit)
		defer cancel()
	}
	from, to := t.world.hosts[t.plan.ends[0].host], t.world.hosts[t.plan.ends[1].host]
	start := time.Now()
	c, err := (*stack.Stack)(from.stack).Dial(ctx, to.addr, stack.DialConfig{Config: stack.Config(from.plan.conn), Tag: []byte{byte(t.number)}})
	if took := time.Since(start); t.plan.dialLimit > 0 && took > t.plan.dialLimit {
		t.errorf("a dial cancelled after %v returned after %v", t.plan.dialLimit, took)
	}
	if t.dialErr = err; err == nil {
		t.ends[0].run((*rsock.Conn)(c.HandOver()))
	}
}

func (t *talk) harmed() bool {
	return slices.ContainsFunc(t.faults, func(f fault) bool { return f.harms(t) })
}

// check holds a finished connection to the promise.
func (t *talk) check() {
	for _, e := range t.ends {
		e.checkSafety()
	}
	switch {
	case t.harmed():
	case t.dialErr != nil:
		cancelled := t.plan.dialLimit > 0 && errors.Is(t.dialErr, context.DeadlineExceeded)
		noRoute := (errors.Is(t.dialErr, syscall.EHOSTUNREACH) || errors.Is(t.dialErr, syscall.ENETUNREACH)) &&
			slices.ContainsFunc(t.faults, func(f fault) bool { return f.kind == flap && f.touches(t) })
		if !cancelled && !noRoute && (!t.world.tight || !outOfResources(t.dialErr)) {
			t.errorf("no fault touched it, but Dial failed: %v", t.dialErr)
		}
	case !t.plan.cut():
		for _, e := range t.ends {
			e.checkDelivery()
		}
	}
}

func outOfResources(err error) bool {
	return errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ECONNREFUSED) && strings.Contains(err.Error(), "memory")
}

// checkSafety is what holds whatever happened.
func (e *end) checkSafety() {
	if e.read > e.peer.written {
		e.errorf("read %d bytes, of %d that Write accepted", e.read, e.peer.written)
	}
	if errors.Is(e.readErr, io.EOF) && e.read != e.peer.written {
		e.errorf("EOF after %d of %d bytes", e.read, e.peer.written)
	}
	if e.closeTook > boundedClose {
		e.errorf("Close took %v", e.closeTook)
	}
	for _, err := range []error{e.readErr, e.writeErr, e.closeErr} {
		op, isOp := err.(*net.OpError) //nolint:errorlint // callers assert the type
		switch {
		case err == nil || err == io.EOF: //nolint:errorlint // only a bare EOF is one
		case !isOp || op.Timeout():
			e.errorf("not a permanent *net.OpError: %#v", err)
		case errors.Is(err, syscall.EPROTO):
			e.errorf("an honest peer was blamed: %v", err)
		}
	}
}

// checkDelivery is what holds when nothing cut the connection short.
func (e *end) checkDelivery() {
	plan := e.talk.plan
	var wantErr error
	if plan.pattern == halfClose || (plan.pattern == oneWay || plan.pattern == stoppedReader) && e.peer.plan.size > 0 {
		wantErr = io.EOF
	}
	want := plan.rounds * e.peer.plan.size
	if plan.pattern == stoppedReader {
		want = e.peer.written
	}
	if !e.done || e.read != want || !errors.Is(e.readErr, wantErr) || e.writeErr != nil {
		e.errorf("no fault harmed it, but it read %d of %d bytes: %v", e.read, want, e)
	}
	slowed := slices.ContainsFunc(e.talk.faults, func(f fault) bool { return f.touches(e.talk) })
	// On iWARP only the peer's process can confirm delivery.
	unconfirmable := plan.pattern == stoppedReader && e.plan.size > 0 && e.talk.world.fabric.IWARP
	if !slowed && !unconfirmable && (e.closeErr != nil || e.closeTook > promptClose) {
		e.errorf("no fault touched it, but Close took %v: %v", e.closeTook, e.closeErr)
	}
}

func (e *end) String() string {
	c := e.conn.Load()
	if c == nil {
		return "never connected"
	}
	return fmt.Sprintf("done %v, wrote %d (%v), read %d (%v), Close %v, %+v",
		e.done, e.written, e.writeErr, e.read, e.readErr, e.closeErr, c.Stats())
}
