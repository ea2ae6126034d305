package negotiate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

const (
	// folderDoor follows the transports' places among a listener's doors.
	folderDoor = transportCount
	// folderDoorPort is the port of every door in a folder. Each has an address of its own.
	folderDoorPort = 1
)

var errUnannouncedOrNAT = fmt.Errorf("%w: it is behind a NAT such as a published port or a Service address, "+
	"or on another host, or lacks rnet or the shared folder", errUnannounced)

// postSigns lets dialers in other network namespaces find the listener. It
// returns the cause of a connection that comes with no mark.
func (l *listener) postSigns(unannounced cause) cause {
	addr := canonical(l.addr)
	if l.cfg.ShmDir == "" || !addr.Addr().IsUnspecified() && !folder.Reaches(addr.Addr()) {
		return unannounced
	}
	if l.post == nil {
		l.post, l.postErr = l.host.folders.Post(l.cfg.ShmDir, folder.Service{Addr: addr, IPv6Only: l.ipv6Only, Bare: !l.keepsTCP})
	}
	unannounced.err = errUnannouncedOrNAT
	return unannounced
}

// folderErr says why dialers in other network namespaces cannot find the listener at present.
func (l *listener) folderErr() error { return cmp.Or(l.postErr, l.post.Err()) }

// whyUnannounced is the reason of a connection that has come with no offer or knock.
func (l *listener) whyUnannounced() *Fallback {
	err := l.folderErr()
	if err == nil {
		return l.unannounced
	}
	why := &Fallback{slices.Clone(l.unannounced.causes)}
	for i, c := range why.causes {
		if errors.Is(c.err, errUnannouncedOrNAT) {
			why.causes[i].err = fmt.Errorf("%w, as none in another network namespace can: %w", errUnannounced, err)
		}
	}
	return why
}

// takeKnocked greets a connection from another network namespace, if its dialer still wants that.
func (l *listener) takeKnocked(ctx context.Context, tcp *net.TCPConn, source netip.AddrPort) *member {
	// A dialer names its port before its program can write. Even a pull in a hurry gives it a moment.
	grace, shared := l.host.crowdedAge, l.shared.Load()
	if shared && ctx.Err() == nil {
		grace = l.host.sharedGrace
	}
	promise, err := l.promiseGreeting(tcp, grace)
	l.mu.Lock()
	defer l.mu.Unlock()
	key := flowOf(source, addrPortOf(tcp.LocalAddr()))
	if errors.Is(err, folder.ErrUnnamed) && !shared && l.parked[key] == nil && len(l.parked) < l.backlog {
		l.parkUnnamed(key, &parkedConn{tcp: tcp})
		return nil
	}
	return l.greetKnocked(tcp, promise, err)
}

// promiseGreeting waits for the connection's knock until it is as old as grace.
func (l *listener) promiseGreeting(tcp *net.TCPConn, grace time.Duration) (*folder.Promise, error) {
	age := ageOf(tcp)
	if l.post == nil || age >= folder.Lifetime {
		return nil, folder.ErrWithdrawn
	}
	wait, cancel := context.WithTimeout(l.ctx, grace-age)
	defer cancel()
	return l.post.Promise(folder.Flow{Source: canonical(addrPortOf(tcp.RemoteAddr())), Destination: canonical(addrPortOf(tcp.LocalAddr()))}, wait.Done())
}

// parkUnnamed lets other connections pass one whose dialer is busy or throttled. That dial has yet to return.
func (l *listener) parkUnnamed(key flow, p *parkedConn) {
	l.parked[key] = p
	l.poll(l.host.joinGrace, func(expired bool) (done bool) {
		if l.parked[key] != p || l.queue.Closed() {
			return true
		}
		waits := !expired && isIdle(p.tcp)
		promise, err := l.promiseGreeting(p.tcp, 0)
		if waits && errors.Is(err, folder.ErrUnnamed) {
			return false
		}
		delete(l.parked, key)
		l.greetKnocked(p.tcp, promise, err)
		l.queue.RecheckDemand()
		return true
	})
}

// greetKnocked acts on the outcome of promiseGreeting, under the lock.
func (l *listener) greetKnocked(tcp *net.TCPConn, promise *folder.Promise, err error) *member {
	c := client{transport: SHM, addr: canonical(addrPortOf(tcp.RemoteAddr())).Addr(), inFolder: true}
	switch {
	case l.post == nil:
		l.stayOnTCP(tcp, l.whyUnannounced())
		return nil
	case err != nil:
		l.releaseEarlier(c, nil)
		l.stayOnTCP(tcp, fallbackOfOffer(SHM, err))
		return nil
	}
	m := l.greetForDoor(tcp, c, promise.Bare)
	if m != nil && m.tcp != nil {
		m.holdForPromise(promise)
	}
	return m
}

// holdForPromise is holdForDialer for a dialer that has knocked.
func (m *member) holdForPromise(promise *folder.Promise) {
	l := m.listener
	held, cancel := context.WithCancel(l.ctx)
	if m.answer = closerFunc(cancel); !m.bare {
		l.promised = append(l.promised, m)
	}
	l.workers.Go(func() {
		defer cancel()
		astray := false
		select {
		case <-promise.Done():
			astray = promise.WentAstray(m.secret.id)
		case <-held.Done():
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if astray && !m.onPath() {
			m.answer = nil // so the join ends the hold
		} else {
			m.release(errJoinsLate)
		}
	})
}

// releaseEarlier keeps a connection of c from passing those whose dials may have returned
// before its own began. m is nil unless it was greeted. One that has its path leaves the
// others their time to join, since a burst of dials joins in any order.
func (l *listener) releaseEarlier(c client, m *member) {
	var earlier []*member
	joined := m != nil && m.onPath()
	for _, held := range l.promised {
		if held == m {
			break
		}
		if held.client == c && (!joined || held.onPath()) {
			earlier = append(earlier, held)
		}
	}
	for _, held := range earlier {
		held.release(errJoinsLate)
	}
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}

// nameFolderDoor gives g the listener's door in its folder, if it can have one. Unlike
// the other doors, it belongs to no network namespace.
func (l *listener) nameFolderDoor(g *greeting) {
	if old := l.doors[folderDoor]; old == nil || old.doorway.Lost() {
		d, err := l.host.doors.enter(l, doorKey{transport: SHM, stream: l.cfg.Stream, keepsTCP: l.keepsTCP, folder: l.cfg.ShmDir})
		if err != nil {
			l.logFolderFailure(logging.Later, err)
			return
		}
		if l.doors[folderDoor] = d; old != nil {
			l.workers.Go(func() { l.leaveDoor(old) })
		}
	}
	g.terms |= termFolder
	g.door, g.folderDoor = folderDoorPort, l.doors[folderDoor].doorway.Door
}

func (l *listener) logFolderFailure(log logging.Func, err error) {
	log(slog.LevelWarn, "listener does not serve other network namespaces", slog.String("addr", l.addr.String()), slog.String("error", err.Error()))
}

// findPlace returns the address at which a new door is to listen.
func (d *door) findPlace() (addr netip.AddrPort, err error) {
	if d.folder == "" {
		return netip.AddrPortFrom(d.bind, 0), nil
	}
	if d.doorway, err = folder.OpenDoorway(d.folder); err != nil {
		return addr, err
	}
	return netip.AddrPortFrom(d.doorway.Door.Addr(), folderDoorPort), nil
}
