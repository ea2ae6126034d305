//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A cmID is a connection manager's id. It is destroyed once it is closed and no
// call is using it.
type cmID struct {
	raw     *abi.ID
	channel *cmChannel
	token   uint64

	mu      sync.Mutex
	handler func(cmEvent)
	calls   int
	closed  bool
}

// newID returns an id whose events go to handler, on the channel's loop.
func newID(handler func(cmEvent)) (*cmID, error) {
	id := &cmID{handler: handler}
	var raw *abi.ID
	cmContexts.calls.RLock()
	err := register(id)
	if err == nil {
		err = lib.createID.run(addrOf(id.channel.raw), uintptr(unsafe.Pointer(&raw)), uintptr(id.token), abi.RDMA_PS_TCP)
	}
	cmContexts.calls.RUnlock()
	if err != nil {
		if id.channel != nil {
			id.channel.remove(id)
		}
		return nil, err
	}
	id.raw = raw
	return id, nil
}

func (id *cmID) setHandler(handler func(cmEvent)) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.handler = handler
}

func (id *cmID) deliver(event cmEvent) {
	id.mu.Lock()
	handler := id.handler
	id.mu.Unlock()
	if handler != nil {
		handler(event)
	} else if event.request != nil {
		refuseLater(event.request)
	}
}

// use runs call, unless the id is closed, and keeps the id alive meanwhile.
func (id *cmID) use(call func(handle uintptr) error) error {
	id.mu.Lock()
	if id.closed {
		id.mu.Unlock()
		return net.ErrClosed
	}
	id.calls++
	id.mu.Unlock()

	err := call(addrOf(id.raw))

	id.mu.Lock()
	id.calls--
	last := id.closed && id.calls == 0
	id.mu.Unlock()
	if last {
		id.destroy()
	}
	return err
}

func (id *cmID) close() {
	id.mu.Lock()
	last := !id.closed && id.calls == 0
	id.closed, id.handler = true, nil
	id.mu.Unlock()
	if last {
		id.destroy()
	}
}

func (id *cmID) destroy() {
	cmContexts.calls.RLock()
	lib.destroyID.call(addrOf(id.raw))
	cmContexts.calls.RUnlock()
	id.channel.remove(id)
}

func setOption[T uint8 | int32](id *cmID, option uintptr, value T) error {
	return lib.setOption.run(addrOf(id.raw), abi.RDMA_OPTION_ID, option, uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value))
}

// setPathOptions precedes route resolution, listening or accepting.
func (id *cmID) setPathOptions(path ibv.Path) error {
	if path.TrafficClass != 0 {
		if err := setOption(id, abi.RDMA_OPTION_ID_TOS, path.TrafficClass); err != nil {
			return err
		}
	}
	if path.AckTimeout <= 0 {
		return nil
	}
	// Older kernels lack the option. The QP gets the timeout from startQP anyway.
	err := setOption(id, abi.RDMA_OPTION_ID_ACK_TIMEOUT, ackTimeoutCode(path.AckTimeout))
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.ENOPROTOOPT) || errors.Is(err, syscall.EINVAL) {
		return nil
	}
	return err
}

// matchesPath says whether the id's device and port, if it has them yet, are path's.
func (id *cmID) matchesPath(path ibv.Path) bool {
	return id.raw.Verbs == nil || onPath(path, id.raw.Verbs.Device, int(id.raw.Port))
}

func onPath(path ibv.Path, dev *abi.Device, port int) bool {
	return (path.Device == "" || path.Device == nameOf(dev)) && (path.Port == 0 || path.Port == port)
}

// avoids says whether path keeps away from dev for being iWARP.
func avoids(path ibv.Path, dev *abi.Device) bool {
	return path.AvoidTCPPorts && dev.Transport == abi.IBV_TRANSPORT_IWARP
}

// checkTCPPorts must pass before the id listens or connects. Until then an iWARP
// device neither takes a TCP port nor sends to one.
func (id *cmID) checkTCPPorts(path ibv.Path) error {
	if verbs := id.raw.Verbs; verbs != nil && avoids(path, verbs.Device) {
		return &tcpPortsError{nameOf(verbs.Device)}
	}
	return nil
}

func (id *cmID) bindRaw(addr *abi.Sockaddr) error {
	cmContexts.calls.RLock()
	defer cmContexts.calls.RUnlock()
	err := lib.bindAddr.run(addrOf(id.raw), uintptr(unsafe.Pointer(addr)))
	cmContexts.track(id.raw.Verbs)
	return err
}

// bind fails with the errors that TCP gives.
func (id *cmID) bind(addr netip.AddrPort) error {
	raw, err := toSockaddr(addr)
	if err != nil {
		return err
	}
	switch err = id.bindRaw(raw); {
	case errors.Is(err, syscall.ENODEV):
		err = os.NewSyscallError(lib.bindAddr.name, syscall.EADDRNOTAVAIL)
		return unlessOutOfDescriptors(fmt.Errorf("%w (no RDMA device has %v)", err, addr.Addr()))
	case errors.Is(err, syscall.EADDRNOTAVAIL) && addr.Port() != 0:
		// This is also the kernel's word for a clash that involves a wildcard.
		if own, _ := readHostAddrs(); addr.Addr().IsUnspecified() || own.has(addr.Addr()) {
			return os.NewSyscallError(lib.bindAddr.name, syscall.EADDRINUSE)
		}
	}
	return err
}

func (id *cmID) reject(data []byte) error {
	return id.use(func(handle uintptr) error {
		return lib.reject.run(handle, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)))
	})
}

// refuse rejects a request, whose dialer may have left, and closes it.
func (id *cmID) refuse() {
	_ = id.reject(nil)
	id.close()
}

// maxRefusals bounds the requests that wait to be refused. At the bound the loop
// pauses, and the kernel drops what overflows its own backlog.
const maxRefusals = 1024

var refusals = struct {
	slots chan struct{}
	// turn keeps a flood from taking a thread for each request.
	turn sync.Mutex
}{slots: make(chan struct{}, maxRefusals)}

// refuseLater is refuse for the channel's loop, where destroying is not allowed.
func refuseLater(request *cmID) {
	refusals.slots <- struct{}{}
	go func() {
		refusals.turn.Lock()
		defer refusals.turn.Unlock()
		request.refuse()
		<-refusals.slots
	}()
}

// useInBackground is use for a call that may block past its caller's patience.
// The channel hears only of failure, since success brings an event.
func (id *cmID) useInBackground(call func(handle uintptr) error) <-chan error {
	failed := make(chan error, 1)
	go func() {
		if err := id.use(call); err != nil {
			failed <- err
		}
	}()
	return failed
}
