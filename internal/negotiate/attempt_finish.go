package negotiate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// withdrawalPoll is how often a dial that waits for its greeting looks whether
// the offer still stands.
const withdrawalPoll = 20 * time.Millisecond

// errWithdrawn is a reset, as is the end of the TCP connection that may follow it.
var errWithdrawn = fmt.Errorf("it gave the offer up: %w", syscall.ECONNRESET)

// finish makes the connection that the program gets.
func (a *attempt) finish(ctx context.Context) (net.Conn, error) {
	conn, err := a.settle(ctx)
	if err != nil {
		if a.abandon(); a.mayRedial(err) {
			return a.redial(ctx)
		}
		return nil, a.opError(a.addr, err)
	}
	// A listener that has no room may forbid TCP, and then it is the one that keeps connections brief.
	_, bare := conn.(*holdingConn)
	if bare || slices.ContainsFunc(a.why.causes, func(c cause) bool { return errors.Is(c.err, wire.RefusedBacklog) }) {
		a.host.habits.endRun(a.dst)
	} else if a.considered {
		a.host.habits.noteDial(a.dst, a.tcp, time.Now())
	}
	return conn, nil
}

func (a *attempt) settle(ctx context.Context) (net.Conn, error) {
	switch {
	case a.mark == (mark{}) || a.mark.kind == late && !a.offerLate(ctx):
		return a.stayOnTCP(nil)
	case a.shared != nil && !a.shared.bare:
		return a.settleShared(ctx)
	}
	reader, invitation := &greetingReader{tcp: a.tcp}, a.invite()
	g, err := a.awaitGreeting(ctx, reader)
	if invitation != nil && err == nil {
		defer invitation.end(&g)
	} else if invitation != nil {
		defer invitation.end(nil)
	}
	if fatal := cmp.Or(contextError(ctx), a.tcpErr); err != nil && fatal != nil {
		return nil, fatal
	}
	a.host.habits.update(a.dst, func(k *habit) {
		if k.greeted, k.plain = err == nil, err != nil; a.shared == nil {
			k.shared = TCP
		}
	})
	if errors.Is(err, errDeclined) {
		a.why = *a.noteDeclined()
	} else if isTimeout(err) && a.knocks != nil && a.excluded[TCP] == nil {
		a.noteUngreeted()
	} else if err != nil && a.knocks == nil && a.shared != nil {
		a.why.replace(causeOfUnproven(a.mark.transport, "the port is shared, and no process greeted the connection", err))
	}
	if err != nil {
		return a.stayOnTCP(reader)
	}

	asked := g.terms & (termBare | termIPsec)
	if a.excluded[TCP] != nil {
		asked |= termBare
	}
	if a.mark.transport == RDMA && a.underIPsec() {
		asked |= termIPsec
	}
	if a.shared != nil && asked&termIPsec == 0 {
		a.dialDoor(ctx, &g)
	}
	if a.stream != nil {
		if asked&termBare != 0 {
			a.stream.SetExpendable(false)
		}
		a.join(ctx, &g, asked)
	} else if asked&termIPsec != 0 {
		a.withdraw(causeOfUnproven(RDMA, "", errIPsec))
	}
	switch err := contextError(ctx); {
	case a.stream == nil && err != nil:
		return nil, err
	case asked&termIPsec != 0:
		return a.stayOnTCP(nil)
	case asked&termBare == 0:
		return a.anchor(&g)
	case a.stream == nil:
		a.dropped = a.why.causes[len(a.why.causes)-1].turnedAway()
		return nil, a.why.forbidden(cmp.Or(a.excluded[TCP], errListenerForbidsTCP))
	}
	a.remember()
	return holdAddresses(a.stream, a.network, a.tcp), nil
}

var errListenerForbidsTCP = errors.New("excluded by the listener")

// stayOnTCP returns the plain connection. reader is nil if no greeting can come.
func (a *attempt) stayOnTCP(reader *greetingReader) (net.Conn, error) {
	if a.remember(); a.excluded[TCP] != nil {
		return nil, a.why.forbidden(a.excluded[TCP])
	}
	// A copy, since a.why would keep the attempt, and so the connection, for ever.
	a.host.recordFallback(a.tcp, &Fallback{a.why.causes}, logging.Now)
	if reader != nil && !reader.settled {
		return &lateGreetingConn{TCPMethods: a.tcp, fileWait: a.host.fileWait, greeting: reader}, nil
	}
	return a.tcp, nil
}

// awaitGreeting withdraws the offer if it fails.
func (a *attempt) awaitGreeting(ctx context.Context, reader *greetingReader) (g greeting, err error) {
	wait := a.startWait(ctx)
	defer wait.cancel()
	waiting, giveUp := context.WithCancelCause(wait)
	defer giveUp(nil)
	if s := a.stream; s == nil && a.shared == nil {
		// With no offer open, the listener answers only if its program is in Accept.
		defer afterRunning(a.host.firstAnswerWait, func() { giveUp(nil) })()
	} else if declined := a.knocks.Declined(); declined != nil {
		go func() {
			select {
			case <-declined:
				giveUp(errDeclined)
			case <-waiting.Done():
			}
		}()
	} else if s != nil {
		defer repeat.Every(withdrawalPoll, func() bool {
			select {
			case <-s.Released():
				giveUp(errWithdrawn)
			default:
			}
			return true
		})()
	}
	stop := interruptWhenDone(waiting, a.tcp)
	err = bare(reader.settle())
	stop()
	switch {
	case err == nil:
		g, err = decodeGreeting(reader.buf[:reader.taken])
	case !isTimeout(err):
		a.tcpErr = err
	case errors.Is(context.Cause(waiting), errWithdrawn), errors.Is(context.Cause(waiting), errDeclined):
		err = context.Cause(waiting)
	}
	if err != nil && a.stream != nil {
		a.withdrawUnproven(wait, err)
	}
	return g, err
}

func (a *attempt) withdrawUnproven(wait boundedWait, err error) {
	c := causeOfUnproven(a.mark.transport, "whoever took the offer did not prove to be the TCP peer", err)
	c.waited = wait.waitedInVain(err)
	a.withdraw(c)
}

func (a *attempt) underIPsec() bool {
	table, _ := routes.Open()
	defer table.Close()
	return a.host.underIPsec(table, a.tcp)
}

// join proves the offered stream, or withdraws it.
func (a *attempt) join(ctx context.Context, g *greeting, asked terms) {
	wait := a.startWait(ctx)
	defer wait.cancel()
	ports := pairOf(a.stream)
	checks := a.mark.transport == RDMA && asked&termIPsec == 0 && !a.host.pairs.proven(ports)
	if checks {
		asked |= termCheck
	}
	var serial uint32
	if a.shared != nil {
		serial = 1
	}
	err := errIPsec
	if g.terms&termIPsec == 0 {
		err = join(wait, a.stream, a.mark.transport, &g.secret, serial, asked)
	}
	// A wait that the caller has cut short says nothing of the path.
	if _, faulty := errors.AsType[*faultError](err); checks && (err == nil || faulty && wait.length >= firstAnswerWait && ctx.Err() == nil) {
		a.host.pairs.noteCheck(ports, err, time.Now())
	}
	if err != nil {
		a.withdrawUnproven(wait, err)
	}
}

// anchor returns the connection of a dial that has been greeted.
func (a *attempt) anchor(g *greeting) (net.Conn, error) {
	a.remember()
	why := &Fallback{a.why.causes}
	k := a.newKeeper(g)
	if a.shared != nil {
		k.serial = 1 // dialDoor has spent it
	}
	conn, err := a.host.anchor(a.tcp, a.network, a.mark.transport, k, why)
	if err == nil && a.stream != nil {
		if err = conn.Join(a.stream, provedAlready); err != nil {
			a.dropOffer() // the program will find the reset
			err = nil
		}
	}
	if err != nil { // nothing has left the anchor, so it can go on alone
		a.withdraw(causeOf(a.mark.transport, err))
		return a.stayOnTCP(nil)
	}
	if k.start(conn, a.stream); a.stream == nil {
		a.host.countFallback(a.tcp, why, logging.Now)
	}
	return conn.HandOver(), nil
}

func provedAlready() error { return nil }

// anchor makes tcp the anchor of a connection that has no path yet.
func (h *Host) anchor(tcp *net.TCPConn, nw network, transport Transport, keeper anchor.Keeper, why *Fallback) (*anchor.Conn, error) {
	socket, err := anchor.NewSocket(tcp)
	if err != nil {
		return nil, err
	}
	return anchor.New(h.anchorConfig(socket, nw, transport, keeper, why))
}

func (h *Host) anchorConfig(socket anchor.Socket, nw network, transport Transport, keeper anchor.Keeper, why *Fallback) anchor.Config {
	_ = socket.Control(markDescribed)
	return anchor.Config{
		Socket: socket, Group: &h.anchored, Network: nw.name, Transport: transport.String(), Local: transport == SHM, Why: why, Keeper: keeper,
	}
}
