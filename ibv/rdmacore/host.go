//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A host is where the kernel shows its RDMA devices. Looking there first is
// quick, says what is wrong, and spares the libraries' five-second wait for a
// missing device node.
type host struct{ verbsClass, nodes string }

var thisHost = host{verbsClass: "/sys/class/infiniband_verbs", nodes: "/dev/infiniband"}

// checkVerbs succeeds if some device can be opened.
func (h host) checkVerbs() error {
	entries, err := os.ReadDir(h.verbsClass)
	if errors.Is(err, fs.ErrNotExist) {
		return hostLacks("no RDMA device, and no kernel support")
	} else if err != nil {
		return unlessOutOfDescriptors(hostLacks("cannot list RDMA devices: %w", err))
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "uverbs") {
			if err = h.checkNode(entry.Name(), "ib_uverbs"); err == nil {
				return nil
			}
		}
	}
	if err == nil {
		err = hostLacks("no RDMA device: load the adapter's driver")
	}
	return err
}

// devices changes whenever a device comes, goes or is replaced.
func (h host) devices() []sysfsEntry {
	entries, _ := os.ReadDir(h.verbsClass) // A failure looks like a change, at worst.
	var all []sysfsEntry
	for _, entry := range entries {
		all = append(all, sysfsEntryAt(h.verbsClass+"/"+entry.Name()))
	}
	return all
}

// checkCM succeeds if connections can be made too.
func (h host) checkCM() error {
	if err := h.checkVerbs(); err != nil {
		return err
	}
	return h.checkNode("rdma_cm", "rdma_ucm")
}

func (h host) checkNode(name, module string) error {
	path := h.nodes + "/" + name
	switch err := mayOpen(path); {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return hostLacks("%s is missing: module %s makes it", path, module)
	default:
		return hostLacks("no read and write access to %s: %w", path, err)
	}
}

func mayOpen(path string) error {
	// EPERM is a device cgroup's answer, which Faccessat takes for a missing system
	// call and replaces with a look at the file's mode.
	const mode = unix.R_OK | unix.W_OK
	if err := unix.Access(path, mode); errors.Is(err, unix.EPERM) {
		return err
	}
	return unix.Faccessat(unix.AT_FDCWD, path, mode, unix.AT_EACCESS)
}

// forbiddenLinks returns the interfaces that have only devices which this process
// may not open. To bind one of their addresses, librdmacm would wait five seconds
// under the lock that every id needs. A missing node it passes over.
func (h host) forbiddenLinks() map[uint32]bool {
	var allowed []string
	links := map[uint32]bool{}
	devices, _ := filepath.Glob(h.verbsClass + "/uverbs*")
	for _, device := range devices {
		if err := mayOpen(h.nodes + "/" + filepath.Base(device)); err == nil {
			allowed = append(allowed, device)
		} else if !errors.Is(err, fs.ErrNotExist) {
			markLinks(links, device+"/device/net/*", true)
		}
	}
	if len(links) > 0 {
		for _, device := range allowed {
			markLinks(links, device+"/device/net/*", false)
		}
	}
	return links
}

// markLinks marks the interfaces that match in sysfs, and the bonds and VLANs on them.
func markLinks(links map[uint32]bool, pattern string, mark bool) {
	dirs, _ := filepath.Glob(pattern)
	for _, dir := range dirs {
		text, _ := os.ReadFile(dir + "/ifindex") // The interface may have gone.
		if index, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32); err == nil {
			links[uint32(index)] = mark
			markLinks(links, dir+"/upper_*", mark)
		}
	}
}

// prepareFork must precede the first use of a device. Failure means that other
// code came first, and is harmless to Go, whose children never copy its memory.
var prepareFork = sync.OnceFunc(func() {
	if lib.isForkInitialized.addr == 0 || int32(lib.isForkInitialized.call()) == abi.IBV_FORK_DISABLED {
		lib.forkInit.call()
	}
})

const removalCheckInterval = time.Second

// A sysfsEntry is a device's entry in sysfs. The kernel takes it away before it
// waits for the device's users, and a device that returns gets a new one.
type sysfsEntry struct {
	path  string
	inode uint64
}

func sysfsEntryAt(path string) sysfsEntry {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat) // Without an inode, it is gone already.
	return sysfsEntry{path, stat.Ino}
}

func sysfsEntryOf(dev *abi.Device) sysfsEntry {
	return sysfsEntryAt(unix.ByteSliceToString(dev.NodePath[:]))
}

func (p sysfsEntry) gone() bool {
	var stat unix.Stat_t
	if err := unix.Stat(p.path, &stat); err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	return stat.Ino != p.inode
}

// watch calls onGone once the entry is gone, unless wanted has turned false.
// Between looks it holds no goroutine and no descriptor.
func (p sysfsEntry) watch(wanted func() bool, onGone func()) {
	time.AfterFunc(removalCheckInterval, func() {
		switch {
		case !wanted():
		case p.gone():
			onGone()
		default:
			p.watch(wanted, onGone)
		}
	})
}
