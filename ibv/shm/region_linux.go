package shm

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	// arenaStep is how much of an arena is opened at a time.
	arenaStep    = 256 << 10
	narrowOffset = int64(unsafe.Offsetof(header{}.narrow))
)

// A region is one end's sparse memory file, mapped: a header, and the arena
// that its receive buffers come from.
type region struct {
	*header
	headerPages []byte
	// arena is the part that is mapped from the start. Only the first opened bytes can
	// be touched, since mlockall fills in every page that can.
	arena  []byte
	opened int
	// size is that of the whole arena, which wide maps while the rest is in use.
	size int
	wide *atomic.Pointer[[]byte]
}

// createRegion returns a new region and its descriptor, which the caller closes
// even after an error.
func createRegion(arenaSize, spareSize, seals int) (region, int, error) {
	size := int64(arenaOffset + arenaSize + spareSize)
	// Asking first spares the process a SIGXFSZ.
	if err := checkFileSize(size); err != nil {
		return region{}, -1, err
	}
	fd, err := unix.MemfdCreate("rnet-shm", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return region{}, -1, systemError("memfd_create", err)
	}
	if err := unix.Ftruncate(fd, size); err != nil {
		return region{}, fd, systemError("ftruncate", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		return region{}, fd, systemError("fcntl", err)
	}
	first := binary.NativeEndian.AppendUint32(nil, uint32(arenaSize))
	if _, err := unix.Pwrite(fd, first, narrowOffset); err != nil {
		return region{}, fd, systemError("pwrite", err)
	}
	r, err := mapRegion(fd, arenaSize, arenaSize+spareSize)
	return r, fd, err
}

func hasSeals(fd, wanted int) bool {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && seals&wanted == wanted
}

// adoptRegion maps a descriptor that came from the peer.
func adoptRegion(fd, seals int) (region, error) {
	if !hasSeals(fd, seals) {
		return region{}, violation("its memory is not a sealed memfd")
	}
	// A hole in a file of huge pages can fault when the host has none left.
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil || fs.Type != unix.TMPFS_MAGIC {
		return region{}, violation("its memory is not made of ordinary pages")
	}
	var file unix.Stat_t
	err := unix.Fstat(fd, &file)
	arenaSize := file.Size - arenaOffset
	if err != nil || arenaSize <= 0 || arenaSize > maxArenaSize || arenaSize%arenaStep != 0 {
		return region{}, violation("its memory has %d bytes", file.Size)
	}
	var word [4]byte
	_, err = unix.Pread(fd, word[:], narrowOffset)
	first := int64(binary.NativeEndian.Uint32(word[:]))
	if err != nil || first == 0 || first > arenaSize || first%arenaStep != 0 {
		return region{}, violation("its arena of %d bytes has a first part of %d", arenaSize, first)
	}
	return mapRegion(fd, int(first), int(arenaSize))
}

func mapRegion(fd, first, arenaSize int) (r region, err error) {
	r.size, r.wide = arenaSize, new(atomic.Pointer[[]byte])
	size := roundUp(int(unsafe.Sizeof(header{})), os.Getpagesize())
	if r.headerPages, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return region{}, mappingError("mmap", size, err)
	}
	r.header = (*header)(unsafe.Pointer(&r.headerPages[0]))
	if r.arena, err = reserveArena(fd, first); err == nil {
		// A core dump would fill in every hole.
		_ = unix.Madvise(r.arena, unix.MADV_DONTDUMP)
		// This splits the mapping. Later steps only move the boundary.
		err = r.open(arenaStep)
	}
	if err != nil {
		r.unmap()
		return region{}, err
	}
	return r, nil
}

// reserveArena maps one page, unlocks it and stretches it. After
// mlockall(MCL_FUTURE) a new mapping is locked whole, and a stretched one is not.
func reserveArena(fd, arenaSize int) ([]byte, error) {
	page := os.Getpagesize()
	seed, err := unix.Mmap(fd, arenaOffset, page, unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return nil, mappingError("mmap", page, err)
	}
	_ = unix.Munlock(seed)
	arena, err := unix.Mremap(seed, arenaSize, unix.MREMAP_MAYMOVE)
	if err != nil {
		_ = unix.Munmap(seed)
		return nil, mappingError("mremap", arenaSize, err)
	}
	return arena, nil
}

// open lets the arena be touched up to end. Its callers exclude each other.
func (r *region) open(end int) error {
	if end <= r.opened || end > len(r.arena) {
		return nil
	}
	end = roundUp(end, arenaStep)
	if err := unix.Mprotect(r.arena[r.opened:end], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		return mappingError("mprotect", 0, err)
	}
	r.opened = end
	return nil
}

// inUse returns the part of the arena that may have pages.
func (r *region) inUse(opened int) []byte {
	if wide := r.wide.Load(); wide != nil {
		return *wide
	}
	return r.arena[:opened]
}

// resident returns the memory of the header, and of the arena up to end, whoever touched it.
func (r *region) resident(end int) (bytes int64) {
	page := os.Getpagesize()
	var flags [1024]byte
	for _, memory := range [...][]byte{r.headerPages, r.inUse(end)} {
		for part := range slices.Chunk(memory, len(flags)*page) {
			_, _, errno := unix.Syscall(unix.SYS_MINCORE, address(part), uintptr(len(part)), uintptr(unsafe.Pointer(&flags)))
			if errno == unix.ENOMEM { // the wide mapping has just gone
				break
			}
			for _, flag := range flags[:len(part)/page] {
				if errno != 0 || flag&1 != 0 {
					bytes += int64(page)
				}
			}
		}
	}
	return bytes
}

// locked says whether mlockall has taken in the region.
func (r *region) locked() bool {
	return errors.Is(unix.Msync(r.headerPages, unix.MS_INVALIDATE), unix.EBUSY)
}

// unmap passes over what is not mapped.
func (r *region) unmap() {
	_ = unix.Munmap(r.headerPages)
	_ = unix.Munmap(r.arena)
	if r.wide != nil {
		r.unmapWide()
	}
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
