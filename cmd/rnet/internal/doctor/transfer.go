package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const (
	transferSize    = 256 << 10
	transferTimeout = 30 * time.Second
)

// transfer sends a checked message to a listener of its own, and back.
func transfer(ctx context.Context, network string, ip netip.Addr, opts endpoint.Options) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	at := endpoint.Address{Network: network, HostPort: netip.AddrPortFrom(ip, 0).String()}
	ln, err := opts.Listen(ctx, at)
	if err != nil {
		return err
	}
	defer new(perf.Server).Start(ctx, ln)()
	target := perf.TargetAt(at.WithPort(endpoint.AddrPort(ln.Addr()).Port()), opts)
	_, err = perf.Trial{Targets: []perf.Target{target}, Mode: perf.Latency, Size: transferSize, Check: true}.Run(ctx)
	return err
}

// checkTransfer records the outcome, but returns a want of memory for checkMemlock.
func (e examination) checkTransfer(ctx context.Context, d Device, p Port) (shortage error) {
	err := transfer(ctx, "rdma", p.address(), endpoint.Options{Device: d.Name, Port: p.Number})
	if lacksLockedMemory(err) {
		return err
	}
	fix := fmt.Sprintf("rping -s -a %[1]v -C 1 & sleep 1; rping -c -a %[1]v -C 1  # if this works, report a bug with rnet selftest", p.address())
	e.recordTransfer("rdma", " through "+portName(d, p), err, append(d.recreateFix(), fix)...)
	return nil
}

func (e examination) checkLoopback(ctx context.Context) {
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	const bringUp = "sudo ip link set lo up"
	if runtime.GOOS == "linux" {
		e.recordTransfer("shm", "", transfer(ctx, "shm", loopback, endpoint.Options{}),
			bringUp+"  # a sandbox must also allow memfd_create and Unix sockets")
	}
	e.recordTransfer("tcp", "", transfer(ctx, "tcp", loopback, endpoint.Options{Transports: []rnet.Transport{rnet.TCP}}), bringUp)
}

func (e examination) recordTransfer(transport, path string, err error, fix ...string) {
	if err == nil {
		e.pass(transport, units.ExactBytes(transferSize)+" there and back"+path)
		if !e.Works(transport) {
			e.Working = append(e.Working, transport)
		}
		return
	}
	detail := fmt.Sprintf("no transfer%s: %v", path, err)
	if bad, ok := errors.AsType[*settings.Error](err); ok {
		e.problem(transport, Fail, Environment, detail, "unset "+bad.Variable)
		return
	}
	e.problem(transport, Fail, TransferFailed, detail, fixOr(err, fix...)...)
}
