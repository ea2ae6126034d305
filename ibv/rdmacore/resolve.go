//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// Only a step that times out is tried again. A silent neighbour thus takes three
// seconds, as it does for TCP. The first tries are short, since the kernel can
// miss a neighbour that answers at once, and then looks again only at the timeout.
var addrTimeoutsMillis = [...]uintptr{20, 180, 2800}

const routeTimeoutMillis = 2000

// A routeError matches ibv.ErrNoRoute and the errno that TCP would give:
// EHOSTUNREACH after a timeout, and otherwise ENETUNREACH.
type routeError struct {
	errno  syscall.Errno
	reason string
}

func (e *routeError) Error() string {
	return fmt.Sprintf("%v (%v: %s)", e.errno, ibv.ErrNoRoute, e.reason)
}

func (e *routeError) Unwrap() []error { return []error{ibv.ErrNoRoute, e.errno} }

// A tcpPortsError is a route that [ibv.Path.AvoidTCPPorts] rules out.
type tcpPortsError struct{ device string }

func (e *tcpPortsError) Error() string { return fmt.Sprintf("%s: %v", e.device, ibv.ErrTCPPorts) }

func (e *tcpPortsError) Unwrap() []error {
	return []error{ibv.ErrTCPPorts, ibv.ErrNoRoute, syscall.ENETUNREACH}
}

// stepError explains a failed step of resolution.
func stepError(step string, cause error) error {
	for _, notOfTheRoute := range []error{syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE, syscall.EADDRINUSE, errCredentials} {
		if errors.Is(cause, notOfTheRoute) {
			return cause
		}
	}
	errno := syscall.ENETUNREACH
	if errors.Is(cause, syscall.ETIMEDOUT) || errors.Is(cause, syscall.EHOSTUNREACH) {
		errno = syscall.EHOSTUNREACH
	}
	return &routeError{errno, fmt.Sprintf("%s: %v", step, cause)}
}

// Resolve implements [ibv.Provider]. With a Path that names a device or port and
// no Source, it also tries each address of this host as the source.
func (*Provider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	dst, src := unmapped(dst), unmapped(opts.Source)
	if !dst.IsValid() {
		return nil, invalid("no destination address")
	}
	if !src.IsValid() || src.Addr().IsUnspecified() {
		src = withIP(src, ipaddr.WildcardLike(dst.Addr()))
	}
	if src.Addr().Is4() != dst.Addr().Is4() {
		return nil, invalid("source %v and destination %v are of different families", src, dst)
	}
	if err := prepareLibraries(thisHost.checkCM); err != nil {
		return nil, err
	}
	resolve := resolveRemote
	if dst.Addr().IsLoopback() || dst.Addr().IsUnspecified() {
		resolve = resolveLoopback
	}
	e, err := resolve(ctx, src, dst, opts.Path)
	if err != nil {
		return nil, err
	}
	return e, nil
}

// wrongSource says that another source address may do better.
func wrongSource(err error) bool {
	return errors.Is(err, ibv.ErrNoRoute) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

func resolveRemote(ctx context.Context, src, dst netip.AddrPort, path ibv.Path) (*endpoint, error) {
	if src.Addr().IsLoopback() {
		return nil, invalid("loopback source %v cannot reach %v", src, dst)
	}
	e, err := resolveWithRetries(ctx, src, dst, path)
	if !wrongSource(err) || !src.Addr().IsUnspecified() || path.Device == "" && path.Port == 0 {
		return e, err
	}
	own, _ := readHostAddrs() // Without them the first error stands.
	for _, ip := range own.like(dst.Addr()) {
		if ipaddr.NeedsZone(ip) != ipaddr.NeedsZone(dst.Addr()) {
			continue
		}
		e, other := resolveWithRetries(ctx, withIP(src, ip), dst, path)
		if !wrongSource(other) {
			return e, other
		}
		if errors.Is(other, ibv.ErrTCPPorts) {
			err = other
		}
	}
	return nil, err
}

// resolveLoopback reaches this host through an RDMA address of its own, since
// RoCE cannot resolve a loopback address.
func resolveLoopback(ctx context.Context, src, dst netip.AddrPort, path ibv.Path) (*endpoint, error) {
	if dst.Addr().IsUnspecified() {
		dst = withIP(dst, ipaddr.LoopbackLike(dst.Addr()))
	}
	own, err := readHostAddrs()
	if err != nil {
		return nil, err
	}
	candidates, shown := own.like(dst.Addr()), src.Addr()
	if shown.IsUnspecified() {
		shown = ipaddr.LoopbackLike(shown)
	} else if !shown.IsLoopback() {
		if !own.has(shown) {
			return nil, fmt.Errorf("source %v: %w", shown, syscall.EADDRNOTAVAIL)
		}
		candidates = hostAddrs{shown}
	}
	var ruledOut error
	for _, ip := range candidates {
		e, err := resolveWithRetries(ctx, withIP(src, ip), withIP(dst, ip), path)
		if err == nil {
			e.local, e.remote = withIP(e.local, shown), dst
		}
		if !wrongSource(err) {
			return e, err
		}
		if errors.Is(err, ibv.ErrTCPPorts) {
			ruledOut = err
		}
	}
	if ruledOut != nil {
		return nil, ruledOut
	}
	return nil, &routeError{syscall.ENETUNREACH, fmt.Sprintf("no RDMA address of this host can stand in for %v", dst.Addr())}
}

func resolveWithRetries(ctx context.Context, src, dst netip.AddrPort, path ibv.Path) (*endpoint, error) {
	for attempt := 0; ; attempt++ {
		e, err := resolveOnce(ctx, src, dst, path, addrTimeoutsMillis[attempt])
		if route, ok := errors.AsType[*routeError](err); !ok || route.errno != syscall.EHOSTUNREACH || attempt == len(addrTimeoutsMillis)-1 {
			return e, err
		}
	}
}

func resolveOnce(ctx context.Context, src, dst netip.AddrPort, path ibv.Path, addrTimeoutMillis uintptr) (*endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// Room for a step's result, an address change and a removal.
	r := resolver{events: make(chan cmEvent, 4), addrTimeoutMillis: addrTimeoutMillis}
	var err error
	if r.id, err = newID(r.onCMEvent); err != nil {
		return nil, err
	}
	var e *endpoint
	if err = r.resolve(ctx, src, dst, path); err == nil {
		e, err = newEndpoint(r.id, stageResolved, path, nil)
	}
	if err != nil {
		r.id.close()
		return nil, err
	}
	e.local, e.remote = zoned(e.local, cmp.Or(src.Addr().Zone(), dst.Addr().Zone())), dst
	return e, nil
}

// A resolver takes one id through address and route resolution.
type resolver struct {
	id                *cmID
	events            chan cmEvent
	addrTimeoutMillis uintptr
}

func (r *resolver) onCMEvent(event cmEvent) {
	select {
	case r.events <- event:
	default:
	}
}

func (r *resolver) resolve(ctx context.Context, src, dst netip.AddrPort, path ibv.Path) error {
	target, err := toSockaddr(dst)
	if err != nil {
		return err
	}
	if err := r.id.setPathOptions(path); err != nil {
		return err
	}
	if !src.Addr().IsUnspecified() || src.Port() != 0 {
		if err := r.id.bind(src); err != nil {
			return err
		}
		if err := r.checkPath(path); err != nil {
			return err
		}
	}
	if err := r.step(ctx, "address resolution", abi.RDMA_CM_EVENT_ADDR_RESOLVED, func(id uintptr) error {
		return lib.resolveAddr.run(id, 0, uintptr(unsafe.Pointer(target)), r.addrTimeoutMillis)
	}); err != nil {
		return err
	}
	if r.id.raw.Verbs == nil {
		return stepError("address resolution", syscall.ENODEV)
	}
	if err := r.checkPath(path); err != nil {
		return err
	}
	return r.step(ctx, "route resolution", abi.RDMA_CM_EVENT_ROUTE_RESOLVED, func(id uintptr) error {
		return lib.resolveRoute.run(id, routeTimeoutMillis)
	})
}

func (r *resolver) checkPath(path ibv.Path) error {
	if r.id.matchesPath(path) {
		return r.id.checkTCPPorts(path)
	}
	return &routeError{syscall.ENETUNREACH, fmt.Sprintf("the route leaves by %s port %d, which the path rules out",
		nameOf(r.id.raw.Verbs.Device), r.id.raw.Port)}
}

// step makes a call, which may wait for ibacm, and awaits its event.
func (r *resolver) step(ctx context.Context, name string, want int32, call func(id uintptr) error) error {
	failed := r.id.useInBackground(call)
	select {
	case event := <-r.events:
		switch {
		case event.kind == want:
			return nil
		case event.status == -1 || event.status == 0:
			// The library could not open the device, or the device has left.
			return stepError(name, unlessOutOfDescriptors(syscall.ENODEV))
		}
		return stepError(name, errnoOf(event.status))
	case err := <-failed:
		return stepError(name, err)
	case <-ctx.Done():
		return ctx.Err()
	}
}
