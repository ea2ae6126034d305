//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// blockLimit bounds one sleep in the kernel, and so how long an idle CQ holds a thread.
const blockLimit = 10 * time.Millisecond

// A completionChannel is waited for in one of two ways: parked in Go's poller, or
// blocked in the kernel. For the second it leaves the poller, where each event
// would wake another thread for nothing.
//
// A wait that changes the way returns at once, which answers any Wake before it.
type completionChannel struct {
	fd int32
	// fetch takes one event, if there is one. No call of it outlasts close.
	fetch  func(uintptr) bool
	closed atomic.Bool
	pace   pace

	// mu orders wake and close against the waiter, who alone changes the way.
	mu       sync.Mutex
	blocking bool
	file     pollfile.File // while parking
	bell     int           // an eventfd, while blocking

	// inKernel is held through a blocking wait.
	inKernel sync.Mutex
	fds      [2]unix.PollFd
	limit    unix.Timespec
}

// threadHeld lets one wait of the process block at a time, since it keeps one of
// the scheduler's processors.
var threadHeld atomic.Bool

const channelName = "RDMA completion channel"

func (c *completionChannel) open(fd int32, fetch func(uintptr) bool) (err error) {
	c.fd, c.fetch = fd, fetch
	c.file, err = newPollFile(fd, channelName)
	return err
}

// park waits in Go's poller.
func (c *completionChannel) park() error {
	switch {
	case !c.blocking:
		if c.file.Wait(c.fetch) != nil && !c.closed.Load() {
			return &ibv.EventError{Event: ibv.Event{Type: ibv.EventDeviceRemoved}}
		}
	case !c.startParking():
		c.sleepInKernel() // For want of a descriptor.
	}
	return c.err()
}

// block waits in the kernel while that pays, and else parks.
func (c *completionChannel) block() error {
	if !c.pace.favorsBlocking() {
		return c.park()
	}
	if !threadHeld.CompareAndSwap(false, true) {
		c.pace.backOff()
		return c.park()
	}
	if worked := c.blocking && c.sleepInKernel() || !c.blocking && c.startBlocking(); !worked {
		c.pace.brisk = false
	}
	threadHeld.Store(false)
	return c.err()
}

func (c *completionChannel) err() error {
	if c.closed.Load() {
		return net.ErrClosed
	}
	return nil
}

// sleepInKernel reports false after silence or a hang-up, which are the poller's to wait out.
func (c *completionChannel) sleepInKernel() bool {
	c.inKernel.Lock()
	defer c.inKernel.Unlock()
	if c.closed.Load() {
		return false
	}
	c.fds = [...]unix.PollFd{{Fd: c.fd, Events: unix.POLLIN}, {Fd: int32(c.bell), Events: unix.POLLIN}}
	c.limit = unix.Timespec{Nsec: int64(blockLimit)}
	if _, err := unix.Ppoll(c.fds[:], &c.limit, nil); err != nil {
		return err == unix.EINTR //nolint:errorlint // a bare errno
	}
	rung := c.fds[1].Revents != 0
	if rung {
		var count [8]byte
		_, _ = unix.Read(c.bell, count[:])
	}
	return c.fds[0].Revents != 0 && c.fetch(0) || rung
}

func (c *completionChannel) startBlocking() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return false
	}
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return false
	}
	_ = c.file.Close()
	c.blocking, c.bell = true, bell
	return true
}

func (c *completionChannel) startParking() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return false
	}
	file, err := newPollFile(c.fd, channelName)
	if err != nil {
		return false
	}
	_ = unix.Close(c.bell)
	c.blocking, c.file = false, file
	return true
}

func (c *completionChannel) wake() {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed.Load():
	case c.blocking:
		c.ring()
	default:
		c.file.Wake()
	}
}

// ring fails only on a counter so full that it is ringing already.
func (c *completionChannel) ring() { _, _ = unix.Write(c.bell, []byte{1, 7: 0}) }

// close ends a wait, and reports whether it was the first. The descriptor stays the library's.
func (c *completionChannel) close() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Swap(true) {
		return false
	}
	if !c.blocking {
		_ = c.file.Close()
		return true
	}
	c.ring()
	c.inKernel.Lock()
	defer c.inKernel.Unlock()
	_ = unix.Close(c.bell)
	return true
}
