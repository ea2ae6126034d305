package ibvtest

import (
	"errors"
	"fmt"
	"runtime/debug"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// maxRegion keeps an absurd size from overflowing the accounts.
const maxRegion = 1 << 40

type pd struct {
	dev    *device
	users  int // registered MRs, SRQs and QPs
	closed bool
}

func (d *device) AllocPD() (ibv.PD, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if err := d.enter("AllocPD", false); err != nil {
		return nil, err
	}
	d.pds++
	d.f.opened(census.PD)
	return &pd{dev: d}, nil
}

func (p *pd) Close() error {
	f := p.dev.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if p.closed {
		return nil
	}
	if p.users > 0 {
		return f.violation("PD closed before %d of its MRs, SRQs and QPs", p.users)
	}
	p.closed = true
	p.dev.pds--
	f.closed(census.PD)
	return p.dev.host.call("PD.Close")
}

// An mr has an even local key and the next odd number as its remote key, so
// that neither works in the other's place.
type mr struct {
	pd     *pd
	mem    []byte
	key    uint32
	access ibv.Access
	pinned int64
	posted int // buffers that the program has not yet got back

	borrowed, deregistered, closed bool
}

func (p *pd) AllocMR(size int, access ibv.Access) (ibv.MR, error) {
	f, h := p.dev.f, p.dev.host
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := p.dev.enter("AllocMR", p.closed); err != nil {
		return nil, err
	}
	switch {
	case size <= 0:
		return nil, invalid("AllocMR of %d bytes", size)
	case int64(size) > maxRegion:
		return nil, fmt.Errorf("ibvtest: AllocMR of %d bytes: %w", size, syscall.ENOMEM)
	case access&(ibv.AccessRemoteWrite|ibv.AccessRemoteAtomic) != 0 && access&ibv.AccessLocalWrite == 0:
		return nil, invalid("AllocMR: remote writes and atomics need AccessLocalWrite")
	}
	pinned, err := h.pin(size)
	if err != nil {
		return nil, err
	}
	mem, err := mapMemory(size)
	if err != nil {
		h.unpin(pinned)
		return nil, fmt.Errorf("ibvtest: map %d bytes: %w", size, err)
	}
	return p.add(&mr{mem: mem, access: access, pinned: pinned}), nil
}

var _ ibv.RegisteringPD = (*pd)(nil)

func (p *pd) RegisterMR(memory []byte, access ibv.Access) (ibv.MR, error) {
	f := p.dev.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := p.dev.enter("RegisterMR", p.closed); err != nil {
		return nil, err
	}
	switch write := access&ibv.AccessLocalWrite != 0; {
	case len(memory) == 0:
		return nil, invalid("RegisterMR of 0 bytes")
	case access&(ibv.AccessRemoteWrite|ibv.AccessRemoteAtomic) != 0 && !write:
		return nil, invalid("RegisterMR: remote writes and atomics need AccessLocalWrite")
	case !touch(memory, write):
		return nil, fmt.Errorf("ibvtest: RegisterMR of memory that is unmapped, or read-only with AccessLocalWrite: %w", syscall.EFAULT)
	}
	pinned, err := p.dev.host.pin(int(address(memory)%uint64(f.cfg.PageSize)) + len(memory))
	if err != nil {
		return nil, err
	}
	return p.add(&mr{mem: memory, access: access, pinned: pinned, borrowed: true}), nil
}

// touch uses each page, as pinning does, and reports whether none faulted.
func touch(memory []byte, write bool) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	for i := 0; i < len(memory); i += pageSize - int(address(memory[i:])%pageSize) {
		to := new(byte)
		if write {
			to = &memory[i]
		}
		move(to, &memory[i])
	}
	return true
}

//go:noinline
//go:norace
func move(to, from *byte) { *to = *from }

func (p *pd) add(m *mr) *mr {
	f := p.dev.f
	m.pd, m.key = p, uint32(2*len(f.regions))
	f.regions = append(f.regions, m)
	p.users++
	f.opened(census.MR)
	return m
}

func address(buf []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) }

func (m *mr) Bytes() []byte          { return m.mem }
func (m *mr) LocalKey() uint32       { return m.key }
func (m *mr) Remote() ibv.RemoteAddr { return ibv.RemoteAddr{Addr: address(m.mem), Key: m.key + 1} }

func (m *mr) Deregister() error {
	dev := m.pd.dev
	dev.f.mu.Lock()
	defer dev.f.mu.Unlock()
	if m.closed {
		return dev.f.violation("MR.Deregister after Close")
	}
	if err := m.deregister(); err != nil {
		return err
	}
	return dev.host.call("MR.Deregister")
}

func (m *mr) deregister() error {
	dev := m.pd.dev
	if m.posted > 0 {
		return dev.f.violation("MR closed or deregistered while %d buffers in it are posted", m.posted)
	}
	if !m.deregistered {
		m.deregistered = true
		m.pd.users--
		dev.f.regions[m.key/2] = nil
		dev.host.unpin(m.pinned)
	}
	return nil
}

func (m *mr) Close() error {
	dev := m.pd.dev
	dev.f.mu.Lock()
	defer dev.f.mu.Unlock()
	if m.closed {
		return nil
	}
	if err := m.deregister(); err != nil {
		return err
	}
	m.closed = true
	dev.f.closed(census.MR)
	if m.borrowed {
		return dev.host.call("MR.Close")
	}
	return errors.Join(unmapMemory(m.mem), dev.host.call("MR.Close"))
}

// region returns the PD's region that has key as either of its keys, or nil.
func (p *pd) region(key uint32) *mr {
	if regions := p.dev.f.regions; uint64(key/2) < uint64(len(regions)) {
		if m := regions[key/2]; m != nil && m.pd == p {
			return m
		}
	}
	return nil
}

// span returns the size bytes at addr, or nil if they are not all in m.
func (m *mr) span(addr uint64, size int) []byte {
	offset := addr - address(m.mem)
	if offset > uint64(len(m.mem)) || size > len(m.mem)-int(offset) {
		return nil
	}
	return m.mem[offset:][:size]
}

// checkLocal returns the region of a buffer that is about to be posted.
func (p *pd) checkLocal(sge *ibv.SGE, need ibv.Access) (*mr, error) {
	f, m := p.dev.f, p.region(sge.Key)
	switch {
	case len(sge.Buf) == 0:
		return nil, f.violation("empty SGE")
	case m == nil || m.key != sge.Key:
		return nil, f.violation("wrong local key %#x: no region of this PD has it", sge.Key)
	case m.span(address(sge.Buf), len(sge.Buf)) == nil:
		return nil, f.violation("buffer of %d bytes is out of the range of the region with key %#x", len(sge.Buf), sge.Key)
	case m.access&need != need:
		return nil, f.violation("the device must write to a region without AccessLocalWrite")
	}
	return m, nil
}

// reach returns the memory that a peer names, or nil if it may not have it.
func (p *pd) reach(at ibv.RemoteAddr, size int, need ibv.Access) []byte {
	m := p.region(at.Key)
	if m == nil || m.key+1 != at.Key || m.access&need == 0 {
		return nil
	}
	return m.span(at.Addr, size)
}
