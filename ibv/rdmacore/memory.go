//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"fmt"
	"os"
	"runtime"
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
	// pinner is set if the memory is the program's.
	pinner *runtime.Pinner
}

// borrowedRegions keeps Go's memory from being reused while an adapter can reach
// it, even if the program drops the region.
var borrowedRegions sync.Map

var _ ibv.RegisteringPD = (*protectionDomain)(nil)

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
	pd.device.node.prefer(memory)
	r, err := pd.register(memory, access)
	if err != nil {
		_ = unix.Munmap(memory)
		return nil, err
	}
	return r, nil
}

func (pd *protectionDomain) RegisterMR(memory []byte, access ibv.Access) (ibv.MR, error) {
	if len(memory) == 0 {
		return nil, invalid("memory region of 0 bytes")
	}
	if err := pd.device.err(); err != nil {
		return nil, err
	}
	pinner := new(runtime.Pinner)
	pinner.Pin(&memory[0]) // Nothing happens to memory that is not Go's.
	r, err := pd.register(memory, access)
	if err != nil {
		pinner.Unpin()
		if errors.Is(err, unix.EFAULT) {
			err = fmt.Errorf("%w (the kernel cannot pin this memory: it must be mapped and within its file, "+
				"and for AccessLocalWrite writable and no shared mapping of a file on disk)", err)
		}
		return nil, err
	}
	r.pinner = pinner
	borrowedRegions.Store(r, nil)
	return r, nil
}

// register relaxes the order of the adapter's accesses to memory that no peer can
// name. Such memory is read only after a completion, which relaxed writes still
// precede. What a peer can name may be polled, by either end, and keeps its order.
func (pd *protectionDomain) register(memory []byte, access ibv.Access) (*memoryRegion, error) {
	start, size, flags := addrOf(&memory[0]), uintptr(len(memory)), uintptr(accessFlags(access))
	var handle uintptr
	var err error
	if flags&^abi.IBV_ACCESS_LOCAL_WRITE == 0 && lib.regMRIOVA2.addr != 0 {
		handle, err = lib.regMRIOVA2.create(pd.handle, start, size, start, flags|abi.IBV_ACCESS_RELAXED_ORDERING)
	}
	// A driver should ignore the flag if it lacks it, but may refuse.
	if handle == 0 && !errors.Is(err, unix.ENOMEM) {
		handle, err = lib.regMR.create(pd.handle, start, size, flags)
	}
	if err != nil {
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

func (r *memoryRegion) Deregister() error {
	return r.destroy(&lib.deregMR, func() {
		if r.pinner != nil {
			r.pinner.Unpin()
			borrowedRegions.Delete(r)
		}
	})
}

func (r *memoryRegion) Close() error {
	err := r.Deregister()
	if err == nil && r.pinner == nil {
		r.unmap.Do(func() { err = os.NewSyscallError("munmap", unix.Munmap(r.memory)) })
	}
	return err
}
