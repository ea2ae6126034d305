//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// A Provider reaches the host's RDMA adapters. All providers of a process share
// their devices.
type Provider struct{}

// New loads the libraries, the first time it is called. It does not look for
// devices: each method does, so one that arrives later is found. What is missing
// is named by an error that matches [ibv.ErrUnavailable].
func New() (*Provider, error) {
	if err := load(); err != nil {
		return nil, err
	}
	return &Provider{}, nil
}

// prepareLibraries makes the libraries fit to call if the host passes checkHost.
func prepareLibraries(checkHost func() error) error {
	if err := load(); err != nil {
		return err
	}
	if err := checkHost(); err != nil {
		return err
	}
	if err := checkBubble(); err != nil {
		return err
	}
	if changedIDs() {
		return unavailable("%w", errCredentials)
	}
	prepareFork()
	return nil
}

// checkBubble keeps a bubble's channels and timers from the goroutines that serve
// the whole process, and those goroutines from stopping its clock.
func checkBubble() error {
	if bubble.Inside() {
		return unavailable("an RDMA adapter cannot be used in a testing/synctest bubble")
	}
	return nil
}

// hostLacks names what the host lacks. The remedy depends on the host, and so is
// the doctor's to give.
func hostLacks(format string, args ...any) error {
	return fmt.Errorf("%w (run rnet doctor)", unavailable(format, args...))
}

func errNoDriver() error {
	return unlessOutOfDescriptors(hostLacks("libibverbs has no driver for this host's RDMA devices"))
}

// explainOpen marks the failures to open a device node that are the host's.
func explainOpen(err error) error {
	if errors.Is(err, syscall.EACCES) || errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.ENOENT) {
		return hostLacks("no read and write access to %s: %w", thisHost.nodes, err)
	}
	return err
}

// listDevices lends the devices present to use.
func listDevices(use func([]*abi.Device)) error {
	if err := prepareLibraries(thisHost.checkVerbs); err != nil {
		return err
	}
	var count int32
	list, err := lib.getDeviceList.create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return unlessOutOfDescriptors(hostLacks("cannot list RDMA devices: %w", err))
	}
	defer lib.freeDeviceList.call(list)
	if count == 0 {
		return errNoDriver()
	}
	use(unsafe.Slice(at[*abi.Device](list), count))
	return nil
}

func nameOf(dev *abi.Device) string { return unix.ByteSliceToString(dev.Name[:]) }

// DeviceNames implements [ibv.DeviceOpener].
func (*Provider) DeviceNames() ([]string, error) {
	var names []string
	err := listDevices(func(list []*abi.Device) {
		for _, dev := range list {
			names = append(names, nameOf(dev))
		}
	})
	return names, err
}

// OpenDevice implements [ibv.DeviceOpener]. An unknown name gives ENODEV.
func (*Provider) OpenDevice(name string) (ibv.Device, error) {
	var opened *device
	openErr := fmt.Errorf("RDMA device %q: %w", name, syscall.ENODEV)
	err := listDevices(func(list []*abi.Device) {
		if i := slices.IndexFunc(list, func(dev *abi.Device) bool { return name == "" || name == nameOf(dev) }); i >= 0 {
			opened, openErr = retainDevice(list[i])
		}
	})
	if err = cmp.Or(err, openErr); err != nil {
		return nil, err
	}
	return opened, nil
}

// invalid reports a caller's mistake.
func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}
