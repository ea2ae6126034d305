// Package rdmacore is the [ibv.Provider] for InfiniBand, RoCE and iWARP
// adapters. It loads libibverbs.so.1 and librdmacm.so.1 at run time, so that
// building needs no C compiler and the program starts on a host without them.
//
// It works on linux/amd64 and linux/arm64. Elsewhere, and with the build tag
// nordma, which keeps the binary static, [New] fails with [ibv.ErrUnavailable].
//
// Every optional interface of package ibv is implemented, but for
// [ibv.PublishingQP].
//
// # Loopback
//
// No adapter has a loopback address. A dial to one goes to an RDMA address of
// this host in the same family, and a listener on one holds its port on every
// address and rejects requests from other hosts. Both report loopback addresses.
// A listener on any other address sees such a dial come from the RDMA address.
//
// # Wildcards
//
// A listener on a wildcard or loopback address listens on each RDMA address of
// the host apart, so that a device which refuses costs only its own addresses.
// It takes up an address or a device that comes later within about a second.
//
// # Where it cannot work
//
// Calls fail with [ibv.ErrUnavailable] in a process that has changed its user or
// groups since it started, whose commands the kernel would refuse at random. They
// also do in a testing/synctest bubble, since one goroutine carries the events of
// the whole process. Package ibvtest works there.
//
// # Device removal
//
// On Soft-RoCE and some other drivers, removal waits until every process has
// closed the device, and may send no event first. Once a device has been used,
// a timer therefore looks for its sysfs entry every second. When that is gone,
// subscribers and endpoints hear [ibv.EventDeviceRemoved], and removal finishes
// as soon as they have closed their objects.
//
// librdmacm keeps two descriptors for each device that it has met, for the
// life of the process. Apart from those and the timer, the provider holds
// nothing while it has no listener, endpoint or device.
//
// # Files
//
//   - The C libraries: library loads and calls them, internal/abi has their
//     structures, and internal/ccall is the data path's way in. host checks sysfs
//     first, and traits lists each driver's habits.
//   - Verbs: device, memory, cq, qp, srq, and async for their events. numa places
//     memory. post builds requests, a batch in a scratch. channel waits for
//     completions, in the way that pace picks. manual connects a QP without the
//     connection manager.
//   - The connection manager: cmid, cmchannel and cmcontexts wrap its objects.
//     resolve, endpoint, connect and ece make a connection. listener takes requests
//     through bindings, which follow the addresses that addresswatch reports.
//     localaddrs lists those of active ports, and asks kernelcm whose each is.
package rdmacore

import (
	"fmt"

	"github.com/rsock-go/rnet/ibv"
)

var (
	_ ibv.Provider      = (*Provider)(nil)
	_ ibv.DeviceOpener  = (*Provider)(nil)
	_ ibv.AddressLister = (*Provider)(nil)
)

// unavailable says why the provider cannot work.
func unavailable(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ibv.ErrUnavailable, fmt.Errorf(format, args...))
}
