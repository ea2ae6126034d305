//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

type protectionDomain struct{ object }

func (d *device) AllocPD() (ibv.PD, error) {
	if err := d.err(); err != nil {
		return nil, err
	}
	handle, err := lib.allocPD.create(addrOf(d.context))
	if err != nil {
		return nil, err
	}
	pd := &protectionDomain{}
	pd.adopt(d, handle, census.PD, nil)
	return pd, nil
}

func (pd *protectionDomain) Close() error { return pd.destroy(&lib.deallocPD, nil) }

type memoryRegion struct {
	object
	memory     []byte
	lkey, rkey uint32
	unmap      sync.Once
}

func mapMemory(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return memory, explainMapping(err)
}

// accessFlags relies on ibv.Access having the bits of libibverbs.
func accessFlags(access ibv.Access) uint32 {
	return uint32(access) & (abi.IBV_ACCESS_LOCAL_WRITE | abi.IBV_ACCESS_REMOTE_WRITE |
		abi.IBV_ACCESS_REMOTE_READ | abi.IBV_ACCESS_REMOTE_ATOMIC)
}

func (pd *protectionDomain) AllocMR(size int, access ibv.Access) (ibv.MR, error) {
	if size <= 0 {
		return nil, invalid("memory region of %d bytes", size)
	}
	if err := pd.device.err(); err != nil {
		return nil, err
	}
	memory, err := mapMemory(size)
	if err != nil {
		return nil, err
	}
	handle, err := lib.regMR.create(pd.handle, addrOf(&memory[0]), uintptr(size), uintptr(accessFlags(access)))
	if err != nil {
		_ = unix.Munmap(memory)
		return nil, explainPinning(err)
	}
	raw := at[abi.MR](handle)
	r := &memoryRegion{memory: memory, lkey: raw.LKey, rkey: raw.RKey}
	r.adopt(pd.device, handle, census.MR, nil)
	return r, nil
}

func (r *memoryRegion) Bytes() []byte { return r.memory }

func (r *memoryRegion) LocalKey() uint32 { return r.lkey }

func (r *memoryRegion) Remote() ibv.RemoteAddr {
	return ibv.RemoteAddr{Addr: uint64(addrOf(&r.memory[0])), Key: r.rkey}
}

func (r *memoryRegion) Deregister() error { return r.destroy(&lib.deregMR, nil) }

func (r *memoryRegion) Close() error {
	err := r.Deregister()
	if err == nil {
		r.unmap.Do(func() { err = os.NewSyscallError("munmap", unix.Munmap(r.memory)) })
	}
	return err
}
