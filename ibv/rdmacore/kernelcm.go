//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A kernelCM is the connection manager without librdmacm, which would open the
// device of every address that it binds, and keep it open.
type kernelCM struct{ fd int }

// noDeviceIndex stands for the index where the kernel or the library has none.
const noDeviceIndex = -1

// writeCommand is replaced by tests.
var writeCommand = unix.Write

func openKernelCM() (kernelCM, error) {
	path := thisHost.nodes + "/rdma_cm"
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return kernelCM{}, explainOpen(limit.ExplainDescriptors(&os.PathError{Op: "open", Path: path, Err: err}))
	}
	return kernelCM{fd}, nil
}

// close also destroys the ids.
func (k kernelCM) close() { _ = unix.Close(k.fd) }

// portOf returns the port that a bind to ip gets. It fails with ENODEV or
// EADDRNOTAVAIL if there is none.
func (k kernelCM) portOf(ip netip.Addr) (*abi.QueryAddrResponse, error) {
	// The kernel gets the responses' addresses as plain numbers.
	var pinner runtime.Pinner
	defer pinner.Unpin()
	created, bound := &abi.CreateIDResponse{}, &abi.QueryAddrResponse{DeviceIndex: noDeviceIndex}
	pinner.Pin(created)
	pinner.Pin(bound)

	// An id remembers the interface even of a bind that failed, so none is used twice.
	create := abi.CreateIDRequest{Response: uint64(addrOf(created)), PortSpace: abi.RDMA_PS_TCP, QPType: abi.IBV_QPT_RC}
	if err := k.command(abi.RDMA_USER_CM_CMD_CREATE_ID, bytesOf(&create), unsafe.Sizeof(*created)); err != nil {
		return nil, err
	}
	bind := abi.BindRequest{ID: created.ID, AddrSize: unix.SizeofSockaddrInet6, Addr: *sockaddrOn(netip.AddrPortFrom(ip, 0), 0)}
	if ip.Is4() {
		bind.AddrSize = unix.SizeofSockaddrInet4
	}
	if err := k.command(abi.RDMA_USER_CM_CMD_BIND, bytesOf(&bind), 0); err != nil {
		return nil, err
	}
	query := abi.QueryRequest{Response: uint64(addrOf(bound)), ID: created.ID, Option: abi.RDMA_USER_CM_QUERY_ADDR}
	return bound, k.command(abi.RDMA_USER_CM_CMD_QUERY, bytesOf(&query), unsafe.Sizeof(*bound))
}

func (k kernelCM) command(command uint32, request []byte, responseSize uintptr) error {
	header := abi.CommandHeader{Command: command, RequestSize: uint16(len(request)), ResponseSize: uint16(responseSize)}
	_, err := writeCommand(k.fd, slices.Concat(bytesOf(&header), request))
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return commandError("write rdma_cm", errno)
	}
	return err
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }
