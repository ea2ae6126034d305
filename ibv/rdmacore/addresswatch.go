//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A linkAddr is an address of this host with the index of its interface. A
// link-local one has no zone, since the index says the same.
type linkAddr struct {
	ip   netip.Addr
	link uint32
}

// readLinkAddrs returns all but loopback addresses, with one request however
// many interfaces there are.
var readLinkAddrs = func() ([]linkAddr, error) {
	table, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, limit.ExplainDescriptors(os.NewSyscallError("netlinkrib", err))
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	if err != nil {
		return nil, os.NewSyscallError("parsenetlinkmessage", err)
	}
	var addrs []linkAddr
	for _, message := range messages {
		if message.Header.Type != unix.RTM_NEWADDR || len(message.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		attrs, err := syscall.ParseNetlinkRouteAttr(&message)
		if err != nil {
			return nil, os.NewSyscallError("parsenetlinkrouteattr", err)
		}
		var ip netip.Addr
		for _, attr := range attrs {
			// Where both are given, IFA_ADDRESS is the far end of the link.
			if attr.Attr.Type == unix.IFA_LOCAL || attr.Attr.Type == unix.IFA_ADDRESS && !ip.IsValid() {
				ip, _ = netip.AddrFromSlice(attr.Value)
			}
		}
		if ip.IsValid() && !ip.IsLoopback() && !ip.IsUnspecified() {
			const indexOffset = 4 // in struct ifaddrmsg
			addrs = append(addrs, linkAddr{ip, binary.NativeEndian.Uint32(message.Data[indexOffset:])})
		}
	}
	return addrs, nil
}

// An addressWatch hears of changes to the links and addresses of the network
// namespace that it was made in.
type addressWatch struct {
	file      pollfile.File
	namespace sysfsEntry
}

const threadNamespace = "/proc/thread-self/ns/net"

// watchAddresses calls onChange, which must not block, until the watch is closed.
func watchAddresses(onChange func()) (*addressWatch, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, limit.ExplainDescriptors(os.NewSyscallError("socket", err))
	}
	defer func() { _ = unix.Close(fd) }()
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return nil, os.NewSyscallError("bind", err)
	}
	file, err := newPollFile(int32(fd), "address changes")
	if err != nil {
		return nil, err
	}
	go func() {
		// What changed does not matter, so a notice may be cut short or lost.
		var notice [1]byte
		for {
			if _, err := file.Read(notice[:]); err != nil && !errors.Is(err, syscall.ENOBUFS) {
				return
			}
			onChange()
		}
	}()
	return &addressWatch{file, sysfsEntryAt(threadNamespace)}, nil
}

// join moves the calling goroutine, for good, to the watch's namespace.
func (w *addressWatch) join() error {
	if w == nil || sysfsEntryAt(threadNamespace) == w.namespace {
		return nil
	}
	runtime.LockOSThread() // The thread ends with the goroutine.
	var failure error
	err := w.file.Raw.Control(func(socket uintptr) {
		var namespace int
		if namespace, failure = unix.IoctlRetInt(int(socket), unix.SIOCGSKNS); failure == nil {
			failure = errors.Join(unix.Setns(namespace, unix.CLONE_NEWNET), unix.Close(namespace))
		}
	})
	return errors.Join(err, failure)
}

func (w *addressWatch) close() {
	if w != nil {
		_ = w.file.Close()
	}
}
