//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A cmContextTable has the contexts that librdmacm opens for itself. It closes one only
// when it meets a new device and finds the old one gone, while on a driver that
// cannot disassociate, the old one does not go until the context is closed. So
// once removal has begun, we close the context's files and leave placeholders
// under their numbers for the library to close.
type cmContextTable struct {
	// calls is read-locked around every call that may open or close a context,
	// until the result is tracked. Under the write lock the numbers stand still.
	calls sync.RWMutex

	mu   sync.Mutex
	byFD map[int32]*cmContext
}

type cmContext struct {
	device             *abi.Device // for comparison only: it may have been freed
	commandFD, asyncFD int32
	file               fileID
}

var cmContexts = cmContextTable{byFD: map[int32]*cmContext{}}

type fileID struct{ filesystem, inode uint64 }

// deviceFile identifies the device node behind fd. It fails for a placeholder.
func deviceFile(fd int32) (fileID, bool) {
	var stat unix.Stat_t
	err := unix.Fstat(int(fd), &stat)
	return fileID{stat.Dev, stat.Ino}, err == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR
}

// track watches the context of an id, if it has one. The caller holds calls.
func (k *cmContextTable) track(context *abi.Context) {
	if context == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if known := k.byFD[context.CommandFD]; known != nil && known.device == context.Device {
		return
	}
	file, ok := deviceFile(context.CommandFD)
	if !ok {
		return
	}
	c := &cmContext{context.Device, context.CommandFD, context.AsyncFD, file}
	k.byFD[c.commandFD] = c
	k.watch(c, sysfsEntryOf(context.Device))
}

func (k *cmContextTable) watch(c *cmContext, p sysfsEntry) {
	p.watch(func() bool { return k.tracks(c) }, func() {
		if k.closeFiles(c) != nil {
			k.watch(c, p)
		}
	})
}

func (k *cmContextTable) tracks(c *cmContext) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.byFD[c.commandFD] == c
}

func (k *cmContextTable) forget(fd int32) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.byFD, fd)
}

// closeFiles closes the files of c, unless the library has.
func (k *cmContextTable) closeFiles(c *cmContext) error {
	k.calls.Lock()
	defer k.calls.Unlock()
	if !k.tracks(c) {
		return nil
	}
	if file, ok := deviceFile(c.commandFD); ok && file == c.file {
		placeholder, err := unix.Open("/sys/class", unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(placeholder) }()
		for _, fd := range []int32{c.asyncFD, c.commandFD} {
			if err := unix.Dup3(placeholder, int(fd), unix.O_CLOEXEC); err != nil {
				return err
			}
		}
	}
	k.forget(c.commandFD)
	return nil
}

// openOwn opens a context that is never mistaken for one of the library's.
func (k *cmContextTable) openOwn(dev *abi.Device) (*abi.Context, error) {
	k.calls.RLock()
	defer k.calls.RUnlock()
	handle, err := lib.openDevice.create(addrOf(dev))
	if err != nil {
		return nil, err
	}
	context := at[abi.Context](handle)
	k.forget(context.CommandFD)
	return context, nil
}
