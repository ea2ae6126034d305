//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A fakeCM stands behind the entry points of librdmacm, and binds and listens by
// the rules of the kernel's cma.c.
type fakeCM struct {
	t       *testing.T
	channel abi.EventChannel
	bell    *os.File

	mu       sync.Mutex
	adapters []*fakeAdapter
	// plain are the addresses that no adapter has.
	plain    []netip.Addr
	ids      map[uintptr]*fakeID
	events   []*abi.CMEvent
	fetched  *abi.CMEvent
	list     []*abi.Device
	channels int
	lastPort uint16
	// binds counts the attempts, vain ones included.
	binds int
	// silent makes address resolution time out, and neighbourWaits has its timeouts.
	silent         bool
	neighbourWaits []time.Duration
	// optionErrno is the answer to the ack timeout option.
	optionErrno syscall.Errno
}

type fakeAdapter struct {
	device  abi.Device
	context abi.Context
	addrs   []netip.Addr
	// refuses, if set, answers a listen.
	refuses func(netip.AddrPort) syscall.Errno
	// listens and routes count what it was ever asked to do.
	listens, routes int
}

type fakeID struct {
	raw                  abi.ID
	addr                 netip.AddrPort
	adapter              *fakeAdapter
	oneFamily, listening bool
}

var theFakeCM *fakeCM

// fakeEntry makes a method callable from C. Callbacks are never freed.
func fakeEntry(name string, method func(f *fakeCM, a, b, c, d uintptr) uintptr) function {
	return function{name, purego.NewCallback(func(a, b, c, d uintptr) uintptr {
		f := theFakeCM
		f.mu.Lock()
		defer f.mu.Unlock()
		return method(f, a, b, c, d)
	})}
}

func nothing(*fakeCM, uintptr, uintptr, uintptr, uintptr) uintptr { return 0 }

var fakeEntries = map[*function]function{
	&lib.createEventChannel:  fakeEntry("rdma_create_event_channel", (*fakeCM).createChannel),
	&lib.destroyEventChannel: fakeEntry("rdma_destroy_event_channel", (*fakeCM).destroyChannel),
	&lib.ackEvent:            fakeEntry("rdma_ack_cm_event", nothing),
	&lib.freeDeviceList:      fakeEntry("ibv_free_device_list", nothing),
	&lib.getDeviceList:       fakeEntry("ibv_get_device_list", (*fakeCM).getDeviceList),
	&lib.getEvent:            fakeEntry("rdma_get_cm_event", (*fakeCM).getEvent),
	&lib.createID:            fakeEntry("rdma_create_id", (*fakeCM).createID),
	&lib.destroyID:           fakeEntry("rdma_destroy_id", (*fakeCM).destroyID),
	&lib.setOption:           fakeEntry("rdma_set_option", (*fakeCM).setOption),
	&lib.bindAddr:            fakeEntry("rdma_bind_addr", (*fakeCM).bindAddr),
	&lib.listen:              fakeEntry("rdma_listen", (*fakeCM).listen),
	&lib.resolveAddr:         fakeEntry("rdma_resolve_addr", (*fakeCM).resolveAddr),
	&lib.resolveRoute:        fakeEntry("rdma_resolve_route", (*fakeCM).resolveRoute),
}

func replace[T any](t *testing.T, variable *T, value T) {
	saved := *variable
	*variable = value
	t.Cleanup(func() { *variable = saved })
}

// newFakeCM stands for the libraries, the devices and the addresses of the host
// until the test ends.
func newFakeCM(t *testing.T) *fakeCM {
	events, bell, err := os.Pipe()
	require.NoError(t, err)
	f := &fakeCM{t: t, bell: bell, ids: map[uintptr]*fakeID{}, lastPort: 40000}
	f.channel.FD = int32(events.Fd())
	replace(t, &theFakeCM, f)
	replace(t, &lib, lib)
	replace(t, &loading.done, true)
	replace(t, &loading.err, nil)
	replace(t, &rebindInterval, 5*time.Millisecond)
	replace(t, &prepareFork, func() {})
	replace(t, &thisHost, host{verbsClass: t.TempDir(), nodes: t.TempDir()})
	replace(t, &readLinkAddrs, f.linkAddrs)
	_, err = openLibrary("libc.so.6", map[string]*function{"__errno_location": &lib.errnoLocation})
	require.NoError(t, err)
	for entry, fake := range fakeEntries {
		*entry = fake
	}
	require.NoError(t, os.WriteFile(thisHost.nodes+"/rdma_cm", nil, 0o600))
	t.Cleanup(func() {
		// The call that failed a dial may still be on its way out.
		assert.Eventually(t, func() bool {
			cmContexts.calls.Lock() // orders the loop's last call before lib is put back
			defer cmContexts.calls.Unlock()
			f.mu.Lock()
			defer f.mu.Unlock()
			return f.channels == 0
		}, hangGuard, time.Millisecond, "an id was left open")
		_, _ = events.Close(), bell.Close()
	})
	return f
}

func parseAddrs(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs
}

func (f *fakeCM) plug(name string, transport int32, refuses func(netip.AddrPort) syscall.Errno, addrs ...string) *fakeAdapter {
	a := &fakeAdapter{device: abi.Device{Transport: transport}, addrs: parseAddrs(addrs...), refuses: refuses}
	copy(a.device.Name[:], name)
	a.context = abi.Context{Device: &a.device, CommandFD: -1}
	f.change(func() { f.adapters = append(f.adapters, a) })
	for _, dir := range []string{thisHost.nodes, thisHost.verbsClass} {
		require.NoError(f.t, os.WriteFile(dir+"/uverbs-"+name, nil, 0o600))
	}
	return a
}

func (f *fakeCM) change(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// listening returns the addresses that would take a request to port.
func (f *fakeCM) listening(port uint16) (addrs []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, id := range f.ids {
		if id.listening && id.addr.Port() == port {
			addrs = append(addrs, id.addr.Addr().String())
		}
	}
	slices.Sort(addrs)
	return addrs
}

func (f *fakeCM) awaitListening(port uint16, want ...string) {
	f.t.Helper()
	require.EventuallyWithT(f.t, func(t *assert.CollectT) { assert.Equal(t, want, f.listening(port)) }, hangGuard, 5*time.Millisecond)
}

func (f *fakeCM) raise(id *fakeID, kind int32) {
	f.events = append(f.events, &abi.CMEvent{ID: &id.raw, Type: kind})
	_, err := f.bell.Write([]byte{0})
	assert.NoError(f.t, err)
}

func (f *fakeCM) linkAddrs() (all []linkAddr, _ error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, ip := range f.plain {
		all = append(all, linkAddr{ip, 1})
	}
	for i, a := range f.adapters {
		for _, ip := range a.addrs {
			all = append(all, linkAddr{ip, uint32(2 + i)})
		}
	}
	return all, nil
}

func (f *fakeCM) getDeviceList(count, _, _, _ uintptr) uintptr {
	f.list = nil
	for _, a := range f.adapters {
		f.list = append(f.list, &a.device)
	}
	*at[int32](count) = int32(len(f.list))
	return addrOf(unsafe.SliceData(f.list))
}

func (f *fakeCM) createChannel(_, _, _, _ uintptr) uintptr {
	f.channels++
	return addrOf(&f.channel)
}

func (f *fakeCM) destroyChannel(_, _, _, _ uintptr) uintptr {
	f.channels--
	return 0
}

func (f *fakeCM) getEvent(_, event, _, _ uintptr) uintptr {
	if len(f.events) == 0 {
		return uintptr(syscall.EAGAIN)
	}
	f.fetched, f.events = f.events[0], f.events[1:]
	*at[*abi.CMEvent](event) = f.fetched
	return 0
}

func (f *fakeCM) createID(_, result, token, _ uintptr) uintptr {
	id := &fakeID{raw: abi.ID{Token: uint64(token)}}
	f.ids[addrOf(&id.raw)], *at[*abi.ID](result) = id, &id.raw
	return 0
}

func (f *fakeCM) destroyID(id, _, _, _ uintptr) uintptr {
	f.events = slices.DeleteFunc(f.events, func(event *abi.CMEvent) bool { return addrOf(event.ID) == id })
	delete(f.ids, id)
	return 0
}

func (f *fakeCM) setOption(id, _, option, value uintptr) uintptr {
	switch option {
	case abi.RDMA_OPTION_ID_AFONLY:
		f.ids[id].oneFamily = *at[int32](value) != 0
	case abi.RDMA_OPTION_ID_ACK_TIMEOUT:
		return uintptr(f.optionErrno)
	}
	return 0
}

func (f *fakeCM) attach(id *fakeID, ip netip.Addr) bool {
	i := slices.IndexFunc(f.adapters, func(a *fakeAdapter) bool { return slices.Contains(a.addrs, ip) })
	if i >= 0 {
		id.adapter, id.raw.Verbs, id.raw.Port = f.adapters[i], &f.adapters[i].context, 1
	}
	return i >= 0
}

func (f *fakeCM) bindAddr(handle, sockaddr, _, _ uintptr) uintptr {
	id, addr := f.ids[handle], fromSockaddr(at[abi.Sockaddr](sockaddr))
	ip := addr.Addr()
	if f.binds++; !ip.IsUnspecified() && !f.attach(id, ip) {
		return uintptr(syscall.ENODEV)
	}
	if addr.Port() == 0 {
		f.lastPort++
		addr = netip.AddrPortFrom(ip, f.lastPort)
	}
	for _, other := range f.ids {
		switch held := other.addr.Addr(); {
		case other.addr.Port() != addr.Port(), id.oneFamily && other.oneFamily && held.Is4() != ip.Is4():
		case held.IsUnspecified() || ip.IsUnspecified():
			return uintptr(syscall.EADDRNOTAVAIL)
		case held == ip:
			return uintptr(syscall.EADDRINUSE)
		}
	}
	id.addr, id.raw.Local = addr, *sockaddrOn(addr, 0)
	return 0
}

func (f *fakeCM) listen(handle, _, _, _ uintptr) uintptr {
	id := f.ids[handle]
	for _, a := range f.adapters {
		if id.adapter != nil && id.adapter != a {
			continue
		}
		if a.listens++; a.refuses != nil && a.refuses(id.addr) != 0 {
			return uintptr(a.refuses(id.addr))
		}
	}
	id.listening = true
	return 0
}

// resolveAddr reaches only the host's own addresses.
func (f *fakeCM) resolveAddr(handle, _, dst, timeout uintptr) uintptr {
	id := f.ids[handle]
	if f.silent {
		f.neighbourWaits = append(f.neighbourWaits, time.Duration(timeout)*time.Millisecond)
		return uintptr(syscall.ETIMEDOUT)
	}
	if !f.attach(id, fromSockaddr(at[abi.Sockaddr](dst)).Addr()) {
		return uintptr(syscall.ENODEV)
	}
	f.raise(id, abi.RDMA_CM_EVENT_ADDR_RESOLVED)
	return 0
}

// resolveRoute is as far as a dial gets.
func (f *fakeCM) resolveRoute(id, _, _, _ uintptr) uintptr {
	f.ids[id].adapter.routes++
	f.raise(f.ids[id], abi.RDMA_CM_EVENT_ROUTE_ERROR)
	return 0
}
