//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A fakeKernel answers commands about the adapters of a fakeCM. An adapter has one
// port for each address, and its place in the list as its index.
type fakeKernel struct {
	*fakeCM
	// sameGUID gives every adapter one GUID, and noIndex is an older kernel.
	sameGUID, noIndex bool
	bindErrno         syscall.Errno
	bound             []abi.QueryAddrResponse // by id
	fd                int
}

var theFakeKernel *fakeKernel

var (
	fakeDeviceIndex = fakeEntry("ibv_get_device_index", func(f *fakeCM, dev, _, _, _ uintptr) uintptr {
		return uintptr(slices.Index(f.list, at[abi.Device](dev)))
	})
	fakeDeviceGUID = fakeEntry("ibv_get_device_guid", func(f *fakeCM, dev, _, _, _ uintptr) uintptr {
		return uintptr(theFakeKernel.guid(slices.Index(f.list, at[abi.Device](dev))))
	})
)

func newFakeKernel(t *testing.T) *fakeKernel {
	k := &fakeKernel{fakeCM: newFakeCM(t)}
	replace(t, &theFakeKernel, k)
	replace(t, &writeCommand, k.write)
	lib.getDeviceIndex, lib.getDeviceGUID = fakeDeviceIndex, fakeDeviceGUID
	return k
}

func (k *fakeKernel) guid(index int) uint64 {
	if k.sameGUID {
		return 0
	}
	return uint64(index+1) << 40
}

func (k *fakeKernel) write(fd int, message []byte) (int, error) {
	k.fd = fd
	var header abi.CommandHeader
	request := message[copy(bytesOf(&header), message):]
	require.Len(k.t, request, int(header.RequestSize))
	switch header.Command {
	case abi.RDMA_USER_CM_CMD_CREATE_ID:
		var create abi.CreateIDRequest
		copy(bytesOf(&create), request)
		at[abi.CreateIDResponse](uintptr(create.Response)).ID = uint32(len(k.bound))
		k.bound = append(k.bound, abi.QueryAddrResponse{})
	case abi.RDMA_USER_CM_CMD_BIND:
		var bind abi.BindRequest
		copy(bytesOf(&bind), request)
		return len(message), k.bind(&bind)
	case abi.RDMA_USER_CM_CMD_QUERY:
		var query abi.QueryRequest
		copy(bytesOf(&query), request)
		response := bytesOf(&k.bound[query.ID])[:header.ResponseSize]
		if k.noIndex {
			response = response[:unsafe.Offsetof(k.bound[0].DeviceIndex)]
		}
		copy(bytesOf(at[abi.QueryAddrResponse](uintptr(query.Response))), response)
	}
	return len(message), nil
}

func (k *fakeKernel) bind(request *abi.BindRequest) error {
	if k.bindErrno != 0 {
		return k.bindErrno
	}
	if request.AddrSize != map[uint16]uint16{syscall.AF_INET: 16, syscall.AF_INET6: 28}[request.Addr.Family] {
		return syscall.EINVAL
	}
	for index, a := range k.adapters {
		if i := slices.Index(a.addrs, fromSockaddr(&request.Addr).Addr()); i >= 0 {
			k.bound[request.ID] = abi.QueryAddrResponse{NodeGUID: k.guid(index), Port: uint8(i + 1), DeviceIndex: int32(index)}
			return nil
		}
	}
	return syscall.ENODEV
}

func (k *fakeKernel) plugActive(name string, transport int32, addrs ...string) *fakeAdapter {
	a := k.plug(name, transport, nil, addrs...)
	copy(a.device.NodeName[:], "uverbs-"+name)
	copy(a.device.Path[:], k.t.TempDir())
	for i := range addrs {
		k.setState(a, i+1, "4: ACTIVE")
	}
	return a
}

func (k *fakeKernel) setState(a *fakeAdapter, port int, state string) {
	dir := fmt.Sprint(unix.ByteSliceToString(a.device.Path[:]), "/ports/", port)
	require.NoError(k.t, os.MkdirAll(dir, 0o700))
	require.NoError(k.t, os.WriteFile(dir+"/state", []byte(state+"\n"), 0o600))
}

func (k *fakeKernel) expect(path ibv.Path, want ...string) {
	k.t.Helper()
	addrs, err := new(Provider).LocalAddrs(path)
	require.NoError(k.t, err)
	var got []string
	for _, a := range addrs {
		got = append(got, fmt.Sprintf("%v %s/%d", a.Addr, a.Device, a.Port))
	}
	assert.Equal(k.t, want, got)
	assert.Zero(k.t, k.binds, "librdmacm would keep the device open")
	_, err = unix.FcntlInt(uintptr(k.fd), unix.F_GETFD, 0)
	assert.ErrorIs(k.t, err, syscall.EBADF)
}

func TestLocalAddrsHonourPath(t *testing.T) {
	for _, name := range []string{"shared GUID", "older kernel", "older library"} {
		t.Run(name, func(t *testing.T) {
			k := newFakeKernel(t)
			k.sameGUID, k.noIndex = name == "shared GUID", name == "older kernel"
			if name == "older library" {
				lib.getDeviceIndex.addr = 0
			}
			k.plain = parseAddrs("192.0.2.1", "10.0.0.1")
			k.plugActive("mlx5_0", roce, "10.0.0.1", "fd00::1", "fe80::1", "169.254.0.1")
			k.plugActive("siw0", iWARP, "10.0.1.1")
			k.expect(ibv.Path{}, "10.0.0.1 mlx5_0/1", "fd00::1 mlx5_0/2", "10.0.1.1 siw0/1")
			k.expect(avoidTCP, "10.0.0.1 mlx5_0/1", "fd00::1 mlx5_0/2")
			k.expect(ibv.Path{Device: "siw0"}, "10.0.1.1 siw0/1")
			k.expect(ibv.Path{Port: 2}, "fd00::1 mlx5_0/2")
			k.expect(ibv.Path{Device: "siw0", Port: 2})
		})
	}
}

func TestLocalAddrsFollowHost(t *testing.T) {
	k := newFakeKernel(t)
	_, err := new(Provider).LocalAddrs(ibv.Path{})
	require.ErrorIs(t, err, ibv.ErrUnavailable)

	first := k.plugActive("rxe0", roce, "10.0.0.1")
	k.expect(ibv.Path{}, "10.0.0.1 rxe0/1")
	k.plugActive("rxe1", roce, "10.0.1.1")
	k.setState(first, 1, "1: DOWN")
	k.expect(ibv.Path{}, "10.0.1.1 rxe1/1")
	k.setState(first, 1, "4: ACTIVE")
	forbid(t, thisHost.nodes+"/uverbs-rxe1")
	k.expect(ibv.Path{}, "10.0.0.1 rxe0/1")
	k.adapters, k.plain = k.adapters[1:], first.addrs
	k.expect(ibv.Path{})

	k.bindErrno = syscall.ENOMEM
	_, err = new(Provider).LocalAddrs(ibv.Path{})
	require.ErrorIs(t, err, syscall.ENOMEM)
}
