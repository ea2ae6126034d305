//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// portAttempts bounds the tries for a port that is free on every address.
const portAttempts = 8

// bindings are the ids through which one listener listens: one for each address.
//
// The kernel's own wildcard is never listened on. It fails as a whole if one
// device refuses, takes the TCP port on every iWARP device, also one that arrives
// later, and locks a later device that refuses out of the connection manager.
type bindings struct {
	addr      netip.AddrPort
	opts      ibv.ListenOptions
	onRequest func(cmEvent)
	// onLoss hears that an id's device has gone, or its address has moved.
	onLoss func()

	bound map[linkAddr]*binding
	// portHolder keeps the port, without listening, while no address does.
	portHolder *cmID
}

type binding struct {
	id   *cmID
	lost atomic.Bool
}

// moved says whether the address has left the id's device. A RoCE bond takes its
// addresses to the active member, and the id hears only if the MAC changes too.
func (b *binding) moved() bool {
	probe, err := newID(nil)
	if err != nil {
		return false
	}
	defer probe.close()
	anyPort := b.id.raw.Local
	binary.BigEndian.PutUint16(anyPort.Data[:], 0)
	err = probe.bindRaw(&anyPort)
	return errors.Is(err, syscall.ENODEV) || err == nil && probe.raw.Verbs != b.id.raw.Verbs
}

// onEveryAddress says whether the listener takes every address of its families. A
// dial to loopback goes to one of those.
func (b *bindings) onEveryAddress() bool {
	return b.addr.Addr().IsUnspecified() || b.addr.Addr().IsLoopback()
}

func (b *bindings) dualStack() bool {
	return b.addr.Addr() == netip.IPv6Unspecified() && !b.opts.IPv6Only
}

// open binds for the first time, and settles the port.
func (b *bindings) open() error {
	b.bound = map[linkAddr]*binding{}
	asked := b.addr
	for attempt := 1; ; attempt++ {
		mayMove := asked.Port() == 0 && attempt < portAttempts
		err := b.openOnce(mayMove)
		if err == nil {
			return nil
		}
		b.close()
		if !mayMove || !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
		b.addr = asked
	}
}

// openOnce fails if another listener has the port, or if devices refuse and none
// serves. While the port may still move, one device's clash with TCP is enough.
func (b *bindings) openOnce(mayMove bool) error {
	if !b.onEveryAddress() {
		return b.bind(linkAddr{ip: b.addr.Addr()})
	}
	if err := b.holdPort(); err != nil {
		return err
	}
	var refusal error
	for _, err := range b.refresh() {
		_, byDevice := errors.AsType[*deviceRefusal](err)
		switch {
		case errors.Is(err, syscall.EADDRINUSE) && (mayMove || !byDevice):
			return err
		case byDevice || !errors.Is(err, syscall.ENODEV) && !errors.Is(err, syscall.EADDRNOTAVAIL):
			refusal = cmp.Or(refusal, err)
		}
	}
	if len(b.bound) > 0 || errors.Is(refusal, ibv.ErrTCPPorts) && b.otherAdapterMayServe() {
		return nil
	}
	return unlessOutOfDescriptors(refusal)
}

// otherAdapterMayServe says whether some device is not iWARP, and so may yet get
// an address.
func (b *bindings) otherAdapterMayServe() (found bool) {
	_ = listDevices(func(list []*abi.Device) { // Without the list the refusal stands.
		found = slices.ContainsFunc(list, func(dev *abi.Device) bool {
			return dev.Transport == abi.IBV_TRANSPORT_IB && (b.opts.Path.Device == "" || b.opts.Path.Device == nameOf(dev))
		})
	})
	return found
}

// A deviceRefusal is one device's answer to a listen, which others may not share.
type deviceRefusal struct{ error }

func (e *deviceRefusal) Unwrap() error { return e.error }

// holdPort binds the wildcard, which finds a clash or a free port on all addresses.
func (b *bindings) holdPort() error {
	id, err := newID(nil)
	if err != nil {
		return err
	}
	oneFamily := int32(1)
	if b.dualStack() {
		oneFamily = 0
	}
	if err = setOption(id, abi.RDMA_OPTION_ID_AFONLY, oneFamily); err == nil {
		err = id.bind(withIP(b.addr, ipaddr.WildcardLike(b.addr.Addr())))
	}
	if err != nil {
		id.close()
		return err
	}
	b.portHolder = id
	b.settlePort(id)
	return nil
}

func (b *bindings) settlePort(id *cmID) {
	b.addr = netip.AddrPortFrom(b.addr.Addr(), fromSockaddr(&id.raw.Local).Port())
}

func (b *bindings) wanted() ([]linkAddr, error) {
	if !b.onEveryAddress() {
		return []linkAddr{{ip: b.addr.Addr()}}, nil
	}
	all, err := readLinkAddrs()
	forbidden := thisHost.forbiddenLinks()
	return slices.DeleteFunc(all, func(a linkAddr) bool {
		return forbidden[a.link] || !b.dualStack() && a.ip.Is4() != b.addr.Addr().Is4()
	}), err
}

// refresh follows the host's addresses, and says why each that is not served is not.
func (b *bindings) refresh() (failures []error) {
	wanted, err := b.wanted()
	served := map[netip.Addr]bool{}
	for addr, binding := range b.bound {
		if binding.lost.Load() || err == nil && !slices.Contains(wanted, addr) || binding.moved() {
			binding.id.close()
			delete(b.bound, addr)
		} else {
			served[addr.ip] = true
		}
	}
	if err == nil {
		err = prepareLibraries(thisHost.checkCM)
	}
	if err != nil {
		return []error{err}
	}
	// An idle id keeps the channel open while the others come and go.
	idle, err := newID(nil)
	if err != nil {
		return []error{err}
	}
	defer idle.close()
	b.releasePortHolder()
	for _, addr := range wanted {
		if b.bound[addr] != nil {
			continue
		}
		// An address that several links have may clash with itself.
		if err := b.bind(addr); err == nil {
			served[addr.ip] = true
		} else if !served[addr.ip] {
			failures = append(failures, err)
		}
	}
	if len(b.bound) == 0 && b.onEveryAddress() {
		if err := b.holdPort(); err != nil {
			failures = append(failures, err)
		}
	}
	return failures
}

func (b *bindings) bind(addr linkAddr) error {
	binding := &binding{}
	id, err := newID(func(event cmEvent) {
		switch {
		case event.request != nil:
			b.onRequest(event)
		case event.kind == abi.RDMA_CM_EVENT_DEVICE_REMOVAL, event.kind == abi.RDMA_CM_EVENT_ADDR_CHANGE:
			binding.lost.Store(true)
			b.onLoss()
		}
	})
	if err != nil {
		return err
	}
	if err := b.listenOn(id, addr); err != nil {
		id.close()
		return err
	}
	binding.id, b.bound[addr] = id, binding
	b.settlePort(id)
	return nil
}

func (b *bindings) listenOn(id *cmID, addr linkAddr) error {
	path := b.opts.Path
	err := setOption(id, abi.RDMA_OPTION_ID_AFONLY, int32(1))
	if err == nil {
		err = id.setPathOptions(path)
	}
	if err != nil {
		return err
	}
	if b.onEveryAddress() {
		err = id.bindRaw(sockaddrOn(withIP(b.addr, addr.ip), addr.link))
	} else {
		err = id.bind(b.addr)
	}
	switch {
	case err != nil:
		return err
	case id.raw.Verbs == nil:
		return fmt.Errorf("%w (no RDMA device has %v)", syscall.EADDRNOTAVAIL, addr.ip)
	case !id.matchesPath(path):
		return fmt.Errorf("%w (%v is on %s port %d, which the path rules out)",
			syscall.EADDRNOTAVAIL, addr.ip, nameOf(id.raw.Verbs.Device), id.raw.Port)
	}
	if err = id.checkTCPPorts(path); err == nil {
		err = lib.listen.run(addrOf(id.raw), kernelBacklog)
	}
	if err != nil {
		return &deviceRefusal{err}
	}
	return nil
}

func (b *bindings) releasePortHolder() {
	if b.portHolder != nil {
		b.portHolder.close()
		b.portHolder = nil
	}
}

func (b *bindings) close() {
	b.releasePortHolder()
	for _, binding := range b.bound {
		binding.id.close()
	}
	clear(b.bound)
}
