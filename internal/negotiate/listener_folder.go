package negotiate

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"

	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

const (
	// folderDoor follows the transports' places among a listener's doors.
	folderDoor = transportCount
	// folderDoorPort is the port of every door in a folder. Each has an address of its own.
	folderDoorPort = 1
)

// postSigns lets dialers in other network namespaces find the listener. It
// returns the cause of a connection that comes with no mark.
func (l *listener) postSigns(unannounced cause) cause {
	addr := canonical(l.addr)
	if l.post != nil || l.cfg.ShmDir == "" || !addr.Addr().IsUnspecified() && !folder.Reaches(addr.Addr()) {
		return unannounced
	}
	if l.post, l.postErr = l.host.folders.Post(l.cfg.ShmDir, folder.Service{Addr: addr, IPv6Only: l.ipv6Only, Bare: !l.keepsTCP}); l.postErr != nil {
		unannounced.err = fmt.Errorf("%w, as none in another network namespace can: %w", unannounced.err, l.postErr)
	}
	return unannounced
}

// takeKnocked greets a connection from another network namespace, if its dialer still wants that.
func (l *listener) takeKnocked(ctx context.Context, tcp *net.TCPConn, source netip.AddrPort) *member {
	var promise *folder.Promise
	err := folder.ErrWithdrawn
	if age := ageOf(tcp); l.post != nil && age < folder.Lifetime {
		// A dialer names its port before its program can write. Even a pull in a hurry gives it a moment.
		grace := l.host.sharedGrace
		if ctx.Err() != nil {
			grace = l.host.crowdedAge
		}
		wait, cancel := context.WithTimeout(l.ctx, grace-age)
		promise, err = l.post.Promise(folder.Flow{Source: canonical(source), Destination: canonical(addrPortOf(tcp.LocalAddr()))}, wait.Done())
		cancel()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.post == nil:
		l.stayOnTCP(tcp, l.unannounced)
		return nil
	case err != nil:
		l.stayOnTCP(tcp, fallbackOfOffer(SHM, err))
		return nil
	}
	m := l.greetForDoor(tcp, client{transport: SHM, addr: canonical(source).Addr(), inFolder: true}, promise.Bare)
	if m != nil && m.tcp != nil {
		m.holdForPromise(promise)
	}
	return m
}

// holdForPromise is holdForDialer for a dialer that has knocked.
func (m *member) holdForPromise(promise *folder.Promise) {
	l := m.listener
	held, cancel := context.WithCancel(l.ctx)
	m.answer = closerFunc(cancel)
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
		if astray && (m.conn == nil || !m.conn.OnPath()) {
			m.answer = nil // so the join ends the hold
		} else {
			m.release(errJoinsLate)
		}
	})
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}

// nameFolderDoor gives g the listener's door in its folder, if it can have one. Unlike
// the other doors, it belongs to no network namespace.
func (l *listener) nameFolderDoor(g *greeting) {
	if l.doors[folderDoor] == nil {
		d, err := l.host.doors.enter(l, doorKey{transport: SHM, stream: l.cfg.Stream, keepsTCP: l.keepsTCP, folder: l.cfg.ShmDir})
		if err != nil {
			l.logFolderFailure(logging.Later, err)
			return
		}
		l.doors[folderDoor] = d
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
