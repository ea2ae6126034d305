//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// LocalAddrs implements [ibv.AddressLister]. It asks the kernel which port a bind
// to each address gets, so it agrees with Listen and Resolve about VLANs, bonds and
// partitions. It opens no device, and leaves out those that the process may not open.
func (*Provider) LocalAddrs(path ibv.Path) ([]ibv.PortAddr, error) {
	if err := prepareLibraries(thisHost.checkCM); err != nil {
		return nil, err
	}
	var addrs []ibv.PortAddr
	var failure error
	err := listDevices(func(list []*abi.Device) { addrs, failure = addrsOf(list, path) })
	return addrs, cmp.Or(err, failure)
}

func addrsOf(list []*abi.Device, path ibv.Path) ([]ibv.PortAddr, error) {
	own, err := readLinkAddrs()
	if err != nil {
		return nil, err
	}
	kernel, err := openKernelCM()
	if err != nil {
		return nil, err
	}
	defer kernel.close()
	var addrs []ibv.PortAddr
	seen := map[netip.Addr]bool{} // Several links may have one address.
	for _, addr := range own {
		if addr.ip.IsLinkLocalUnicast() || seen[addr.ip] {
			continue
		}
		seen[addr.ip] = true
		bound, err := kernel.portOf(addr.ip)
		if lacksPort(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		i, port := slices.IndexFunc(list, func(dev *abi.Device) bool { return isBoundTo(bound, dev) }), int(bound.Port)
		if i < 0 || !allows(path, list[i], port) {
			continue
		}
		if active, err := portIsActive(list[i], port); err != nil {
			return nil, err
		} else if active {
			addrs = append(addrs, ibv.PortAddr{Addr: addr.ip, Device: nameOf(list[i]), Port: port})
		}
	}
	return addrs, nil
}

// lacksPort says that no device has the address. ENXIO is for one that is being removed.
func lacksPort(err error) bool {
	return errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.ENXIO)
}

// isBoundTo needs the index where there is one, since virtual functions may share a GUID.
func isBoundTo(bound *abi.QueryAddrResponse, dev *abi.Device) bool {
	index := int32(noDeviceIndex)
	if lib.getDeviceIndex.addr != 0 {
		index = int32(lib.getDeviceIndex.call(addrOf(dev)))
	}
	return bound.NodeGUID == uint64(lib.getDeviceGUID.call(addrOf(dev))) &&
		(index == bound.DeviceIndex || index == noDeviceIndex || bound.DeviceIndex == noDeviceIndex)
}

// allows also requires that the process may open the device.
func allows(path ibv.Path, dev *abi.Device, port int) bool {
	return onPath(path, dev, port) && !avoids(path, dev) && mayOpen(thisHost.nodes+"/"+unix.ByteSliceToString(dev.NodeName[:])) == nil
}

// portIsActive counts a port whose device is leaving as inactive.
func portIsActive(dev *abi.Device, port int) (bool, error) {
	state, err := os.ReadFile(fmt.Sprintf("%s/ports/%d/state", unix.ByteSliceToString(dev.Path[:]), port))
	if err = limit.ExplainDescriptors(err); limit.Named(err) {
		return false, err
	}
	return strings.HasPrefix(string(state), fmt.Sprintf("%d:", abi.IBV_PORT_ACTIVE)), nil
}
