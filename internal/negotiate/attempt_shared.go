package negotiate

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/logging"
)

const (
	// sharedWait is how long a dial to a shared port waits for its greeting, so that
	// most return with their path. After a wait in vain, none waits for waitRest.
	sharedWait, waitRest = 50 * time.Millisecond, 2 * time.Second
	// maxVacancy is for how long a shared port that nobody holds is taken to be changing hands.
	maxVacancy = time.Second
	// vacancyPoll is how often a bare dial then offers again, for sharedGrace.
	vacancyPoll = 2 * time.Millisecond
	// maxRedials bounds the new starts of a dial whose connection a leaving process has reset.
	maxRedials = 2
)

var errUngreeted = errors.New("the process that accepts has not greeted it, and may be a plain program or lack this transport")

// A sharedPort is a destination at which the process that accepts may not be the
// one that was offered a path, or may not be rnet.
type sharedPort struct {
	// bare says that one end forbids TCP, so the dial cannot return without its path.
	bare bool
	// waits says that the dial is to wait for a prompt greeting, and outage that no
	// path is to be had at the moment.
	waits, outage bool
}

// A sharedHabit is what dials have shown of a port that was shared.
type sharedHabit struct {
	// shared is the transport on which a listener last said so, or TCP.
	shared                   Transport
	vacantSince, waitsResume time.Time
	// forbidsTCP is what that listener said of itself.
	forbidsTCP bool
	// disowned is the last such answer in the shared folder, or nil.
	disowned *disownment
}

func (c cause) foundShared() bool {
	return errors.Is(c.err, wire.RefusedShared) || errors.Is(c.err, wire.RefusedSharedBare)
}

// foundVacancy reports an offer that found nobody, or whose listener closed under it.
func (c cause) foundVacancy() bool { return c.foundNobody() || errors.Is(c.err, syscall.ECONNRESET) }

// awaitHolder repeats an offer while a shared port changes hands, if the dial needs its path.
func (a *attempt) awaitHolder(ctx context.Context, raw syscall.RawConn, transport Transport) {
	for a.stream == nil && a.host.habits.sharedOn(a.dst) == transport {
		last := len(a.why.causes) - 1
		waits := a.why.causes[last].foundVacancy()
		a.host.habits.update(a.dst, func(k *habit) {
			if waits = waits && (k.forbidsTCP || a.excluded[TCP] != nil); waits {
				k.vacantSince = cmp.Or(k.vacantSince, time.Now())
				waits = time.Since(k.vacantSince) < a.host.sharedGrace
			}
		})
		if !waits {
			return
		}
		select {
		case <-time.After(vacancyPoll):
		case <-ctx.Done():
			return
		}
		a.why.causes = a.why.causes[:last]
		a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return c.transport == transport })
		a.makeOffer(ctx, raw, transport)
	}
}

// markShared chooses the mark, if the offer's failure shows a shared port or fits one that is known.
func (a *attempt) markShared(transport Transport) bool {
	c, now := a.why.causes[len(a.why.causes)-1], time.Now()
	c.remembered = false // a refusal may be, while the port changes hands
	port := sharedPort{bare: a.excluded[TCP] != nil || errors.Is(c.err, wire.RefusedSharedBare), outage: c.willPass(true)}
	if !c.foundShared() && a.host.habits.sharedOn(a.dst) != transport {
		return false
	}
	var fits bool
	a.host.habits.update(a.dst, func(k *habit) {
		switch {
		case c.foundShared():
			fits, k.shared, k.vacantSince, k.plain = true, transport, time.Time{}, false
			k.forbidsTCP = errors.Is(c.err, wire.RefusedSharedBare)
		case !c.foundVacancy():
			fits = port.outage
		case k.vacantSince.IsZero():
			fits, k.vacantSince = true, now
		default:
			if fits = now.Sub(k.vacantSince) < maxVacancy; !fits {
				k.shared = TCP
			}
		}
		port.waits = !port.outage && now.After(k.waitsResume)
	})
	if !fits || port.bare && !c.foundShared() {
		return false
	}
	if !port.outage {
		a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return c.transport == transport })
	}
	if c.foundShared() {
		a.host.failures.forget(a.destination(transport))
	}
	if a.shared, a.mark = &port, (mark{transport: transport}); transport == SHM || a.host.onThisHost(a.dst) {
		if a.mark.kind = invited; port.bare {
			a.mark.kind = invitedBare
		}
	}
	return true
}

// settleShared returns a connection whose path joins whenever its greeting comes.
func (a *attempt) settleShared(ctx context.Context) (net.Conn, error) {
	transport := a.mark.transport
	socket, err := a.newGreetedSocket()
	if err != nil {
		return nil, err
	}
	if !a.shared.outage && a.knocks == nil {
		a.why.replace(causeOfUnproven(transport, "the port is shared", errUngreeted))
	}
	protected := transport == RDMA && a.underIPsec()
	if protected {
		a.why.replace(causeOfUnproven(RDMA, "", errIPsec))
	}
	a.remember()
	why, k := &Fallback{a.why.causes}, a.newKeeper(new(greeting))
	cfg := a.host.anchorConfig(socket, a.network, transport, k, why)
	cfg.Preface = socket
	conn, err := anchor.New(cfg)
	if err != nil {
		socket.withdraw()
		return a.stayOnTCP(&greetingReader{tcp: a.tcp})
	}
	tried := make(chan struct{})
	socket.whenGreeted(func(g *greeting) {
		defer close(tried)
		if g.terms&termIPsec != 0 {
			conn.SetWhy(&Fallback{[]cause{causeOfUnproven(RDMA, "", errIPsec)}})
		} else if g.door != 0 && !protected {
			k.startLate(conn, g)
		} else if k.folder != "" {
			conn.SetWhy(&Fallback{[]cause{causeOf(SHM, errNoFolderDoor)}})
		}
	})
	if err := a.awaitSharedPath(ctx, socket, tried); errors.Is(err, errDeclined) {
		conn.SetWhy(a.noteDeclined())
	} else if err != nil {
		conn.Reset()
		return nil, err
	} else if a.knocks != nil {
		a.knocks.WhenDeclined(func() { conn.SetWhy(a.noteDeclined()) })
	}
	if !conn.OnPath() {
		a.host.countFallback(a.tcp, cmp.Or(fallbackOfAnchored(conn), why), logging.Now)
	}
	return conn.HandOver(), nil
}

// awaitSharedPath waits briefly for the greeting, and then for the first try at a path.
func (a *attempt) awaitSharedPath(ctx context.Context, socket *greetedSocket, tried <-chan struct{}) error {
	if !a.shared.waits {
		return nil
	}
	limit := a.waitLimit(ctx)
	select {
	case <-socket.settled:
	case <-a.knocks.Declined():
		return errDeclined
	case <-ctx.Done():
		return contextError(ctx)
	case <-time.After(min(a.host.sharedWait, limit)):
		if limit >= a.host.sharedWait { // an impatient dial speaks for no other
			a.host.habits.update(a.dst, func(k *habit) { k.waitsResume = time.Now().Add(waitRest) })
		}
		return nil
	}
	if socket.wasReset && a.redials < maxRedials {
		return syscall.ECONNRESET
	}
	if socket.greeting == nil && a.knocks != nil {
		return errDeclined
	}
	if socket.greeting != nil {
		select {
		case <-tried:
		case <-ctx.Done():
			return contextError(ctx)
		case <-time.After(a.waitLimit(ctx)):
		}
	}
	return nil
}

// mayRedial reports that a shared port has reset the connection before either program
// used it. So does a process that closes its listener, and another may remain.
func (a *attempt) mayRedial(err error) bool {
	wasReset := errors.Is(err, syscall.ECONNRESET) && !errors.As(err, new(*Fallback))
	return a.shared != nil && (wasReset || a.dropped) && a.redials < maxRedials
}

// turnedAway reports a join that has failed as it does at a listener that closes.
func (c cause) turnedAway() bool {
	for _, end := range []error{syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF} {
		if errors.Is(c.err, end) {
			return !lacksRoom(c.err)
		}
	}
	return false
}

func (a *attempt) redial(ctx context.Context) (net.Conn, error) {
	next, err := a.startAfter(ctx, a.addr, a.redials+1)
	if err != nil {
		return nil, a.opError(a.addr, err)
	}
	return next.finish(ctx)
}

// dialDoor gets the stream of a bare path, in place of an offer's.
func (a *attempt) dialDoor(ctx context.Context, g *greeting) {
	r := a.routeTo(g)
	r.serial++
	err := errors.New("the listener has no door")
	if g.door != 0 {
		a.stream, err = r.dial(ctx, r.first, r.ticket(true), nil)
	}
	if err != nil {
		a.why.replace(causeOf(r.transport, err))
	}
}
