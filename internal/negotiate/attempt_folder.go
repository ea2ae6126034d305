package negotiate

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

// disownedRest is for how long dials leave the folder out, once its listeners have
// said that a connection went elsewhere. RDMA then has its turn.
const disownedRest = 5 * time.Second

var (
	errLinkLocal    = errors.New("a link-local address is not looked up in the shared folder")
	errDeclined     = errors.New("no listener in the shared folder will greet")
	errNoFolderDoor = errors.New("the listener could not make a socket in the shared folder")
	errUnanswering  = errors.New("no listener has greeted the connection yet")
)

// A disownment is the answer of all the listeners that had signs for a destination.
type disownment struct {
	signs  folder.Signs
	netns  uint64
	source netip.Addr
	until  time.Time
}

// usesFolder reports whether shm can reach the destination only through the shared folder.
func (a *attempt) usesFolder() bool { return a.ShmDir != "" && !isLocal(a.dst) }

// knock chooses the mark if the folder has a listener with the destination's address,
// or else adds to a.why. From there the dial goes as one to a shared port, since it
// cannot know who will accept.
func (a *attempt) knock(raw syscall.RawConn) bool {
	signs, source, err := a.findSigns(raw)
	if err != nil {
		a.why.add(a.explainFolder(err))
		return false
	}
	var disowned, waits bool
	asked, now := disownment{signs: signs, netns: a.netns, source: source}, time.Now()
	a.host.habits.update(a.dst, func(k *habit) {
		last := k.disowned
		disowned = last != nil && now.Before(last.until) && last.netns == a.netns && last.source == source && last.signs.Equal(signs)
		waits = now.After(k.waitsResume)
	})
	if disowned && a.excluded[TCP] == nil {
		c := a.explainFolder(folder.ErrDisowned)
		c.remembered = true
		a.why.add(c)
		return false
	}
	knocks, err := signs.Knock(folder.Flow{Source: netip.AddrPortFrom(source, 0), Destination: canonical(a.dst)})
	if err != nil {
		a.why.add(a.explainFolder(err))
		return false
	}
	a.why.add(a.explainFolder(errUnanswering))
	a.knocks, a.asked = knocks, asked
	a.mark, a.shared = mark{SHM, knocked}, &sharedPort{bare: a.excluded[TCP] != nil || knocks.Bare && waits, waits: waits}
	a.redials = maxRedials // a reset may be a plain server's answer
	return true
}

func (a *attempt) findSigns(raw syscall.RawConn) (signs folder.Signs, source netip.Addr, err error) {
	if _, err = a.host.stack(SHM); err != nil {
		return signs, source, err
	}
	if !folder.Reaches(a.dst.Addr()) {
		return signs, source, fmt.Errorf("%w, and %w", errRemote, errLinkLocal)
	}
	if signs, err = a.host.folders.Signs(a.ShmDir, canonical(a.dst)); err != nil {
		return signs, source, err
	}
	if err = checkMarkable(raw, a.dst.Addr().Is4()); err != nil {
		return signs, source, err
	}
	a.netns = namespaceOf(raw)
	source, err = a.tcpSource()
	return signs, source.Unmap().WithZone(""), err
}

func (a *attempt) explainFolder(err error) cause {
	switch {
	case errors.Is(err, folder.ErrNoSign):
		return causeOf(SHM, &noSignError{a.ShmDir, a.dst})
	case errors.Is(err, folder.ErrDisowned), errors.Is(err, errUnanswering):
		return causeOfUnproven(SHM, fmt.Sprintf("the shared folder %s lists %v", a.ShmDir, a.dst), err)
	}
	return causeOf(SHM, err)
}

// A noSignError is errRemote for a dial that has looked in a folder.
type noSignError struct {
	path string
	dst  netip.AddrPort
}

func (e *noSignError) Error() string {
	return fmt.Sprintf("no listener in the shared folder %s has the address %v: that is another host, "+
		"a NAT such as a published port or a Service address, or a server without the folder", e.path, e.dst)
}

func (*noSignError) Unwrap() error { return errRemote }

// A knockInvitation is the invitation of a dial through a folder.
type knockInvitation struct{ *folder.Knocks }

func (i knockInvitation) end(g *greeting) (answered bool) {
	if g == nil {
		return i.Withdraw(nil)
	}
	return i.Withdraw(&g.id)
}

// invite returns nil if the mark calls for no invitation, or none can be made. The caller ends it.
func (a *attempt) invite() standingInvitation {
	if a.knocks != nil {
		a.knocksTaken = true
		a.knocks.Connected(folder.Flow{
			Source: canonical(addrPortOf(a.tcp.LocalAddr())), Destination: canonical(addrPortOf(a.tcp.RemoteAddr())),
		}, a.excluded[TCP] != nil)
		return knockInvitation{a.knocks}
	}
	if a.mark.invites() {
		if i := invite(a.tcp); i != nil {
			return i
		}
	}
	return nil
}

// dropKnocks ends those that no connection has taken over.
func (a *attempt) dropKnocks() {
	if a.knocks != nil && !a.knocksTaken {
		a.knocksTaken = true
		a.knocks.Withdraw(nil)
	}
}

// noteUngreeted follows a full wait in vain, which a sign for a bare listener has asked for.
// Anyone may have put that up, so it is not believed again for a while.
func (a *attempt) noteUngreeted() {
	a.host.habits.update(a.dst, func(k *habit) { k.waitsResume = time.Now().Add(disownedRest) })
}

// noteDeclined follows the end of every knock without a promise. It returns the new reason, and leaves a as it is.
func (a *attempt) noteDeclined() *Fallback {
	err := a.knocks.Err()
	if errors.Is(err, folder.ErrDisowned) {
		last := a.asked
		last.until = time.Now().Add(disownedRest)
		a.host.habits.update(a.dst, func(k *habit) { k.disowned = &last })
	}
	why := &Fallback{slices.Clone(a.why.causes)}
	why.replace(a.explainFolder(err))
	return why
}
