//go:build !linux || !(amd64 || arm64) || nordma

package rdmacore

import (
	"context"
	"errors"
	"net/netip"
	"runtime"

	"github.com/rsock-go/rnet/ibv"
)

// A Provider reaches the host's RDMA adapters. This build has none.
type Provider struct{}

func unsupported() error {
	if runtime.GOOS == "linux" && (runtime.GOARCH == "amd64" || runtime.GOARCH == "arm64") {
		return unavailable("%w: RDMA was left out of this program: build it without the nordma tag", errors.ErrUnsupported)
	}
	return unavailable("%w: RDMA needs linux/amd64 or linux/arm64, not %s/%s", errors.ErrUnsupported, runtime.GOOS, runtime.GOARCH)
}

// New fails with an error that matches [ibv.ErrUnavailable].
func New() (*Provider, error) { return nil, unsupported() }

// Listen fails as New does.
func (*Provider) Listen(netip.AddrPort, ibv.ListenOptions) (ibv.Listener, error) {
	return nil, unsupported()
}

// Resolve fails as New does.
func (*Provider) Resolve(context.Context, netip.AddrPort, ibv.DialOptions) (ibv.Endpoint, error) {
	return nil, unsupported()
}

// DeviceNames fails as New does.
func (*Provider) DeviceNames() ([]string, error) { return nil, unsupported() }

// OpenDevice fails as New does.
func (*Provider) OpenDevice(string) (ibv.Device, error) { return nil, unsupported() }

// LocalAddrs fails as New does.
func (*Provider) LocalAddrs(ibv.Path) ([]ibv.PortAddr, error) { return nil, unsupported() }
