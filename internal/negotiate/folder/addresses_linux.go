package folder

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxAddresses bounds the addresses for which a wildcard listener has signs.
const maxAddresses = 64

var native = binary.NativeEndian

// An addressWatch follows the addresses of the network namespace in which it was opened.
type addressWatch struct {
	fd    int
	known map[linkAddress]struct{}
}

type linkAddress struct {
	addr netip.Addr
	// The kernel tells apart those that differ only in these.
	link   uint32
	prefix uint8
}

func openNetlink(protocol int) (int, error) {
	return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
}

func sendNetlink(fd int, kind, flags uint16, body []byte) error {
	request := append(make([]byte, unix.SizeofNlMsghdr), body...)
	native.PutUint32(request, uint32(len(request)))
	native.PutUint16(request[4:], kind)
	native.PutUint16(request[6:], unix.NLM_F_REQUEST|flags)
	_, err := unix.Write(fd, request)
	return err
}

func watchAddresses() (*addressWatch, error) {
	fd, err := openNetlink(unix.NETLINK_ROUTE)
	if err == nil {
		w := &addressWatch{fd: fd}
		if err = unix.Bind(fd, &unix.SockaddrNetlink{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}); err == nil {
			err = w.askForAll()
		}
		if err == nil {
			w.update()
			return w, nil
		}
		_ = unix.Close(fd)
	}
	return nil, fmt.Errorf("cannot list the addresses of a wildcard listener by netlink: %w", err)
}

func (w *addressWatch) askForAll() error {
	w.known = map[linkAddress]struct{}{}
	return sendNetlink(w.fd, unix.RTM_GETADDR, unix.NLM_F_DUMP, make([]byte, unix.SizeofIfAddrmsg))
}

// update reads all that the kernel has to say. It starts again if some of that was lost.
func (w *addressWatch) update() {
	buf, lost := make([]byte, 32<<10), false
	for {
		switch n, err := unix.Read(w.fd, buf); {
		case err == nil:
			messages, _ := syscall.ParseNetlinkMessage(buf[:n])
			for _, m := range messages {
				w.apply(&m)
			}
		case errors.Is(err, unix.ENOBUFS):
			lost = true
		case !lost || w.askForAll() != nil:
			return
		default:
			lost = false
		}
	}
}

func (w *addressWatch) apply(m *syscall.NetlinkMessage) {
	if m.Header.Type != unix.RTM_NEWADDR && m.Header.Type != unix.RTM_DELADDR || len(m.Data) < unix.SizeofIfAddrmsg {
		return
	}
	a := linkAddress{link: native.Uint32(m.Data[4:]), prefix: m.Data[1]}
	attributes, _ := syscall.ParseNetlinkRouteAttr(m)
	for _, attribute := range attributes {
		// Where there are both, IFA_ADDRESS is the far end's.
		if attribute.Attr.Type == unix.IFA_LOCAL || attribute.Attr.Type == unix.IFA_ADDRESS && !a.addr.IsValid() {
			a.addr, _ = netip.AddrFromSlice(attribute.Value)
		}
	}
	if m.Header.Type == unix.RTM_DELADDR {
		delete(w.known, a)
	} else if Reaches(a.addr) {
		w.known[a] = struct{}{}
	}
}

// current returns the lowest addresses, so IPv4 first. w may be nil.
func (w *addressWatch) current() (addrs []netip.Addr) {
	if w == nil {
		return nil
	}
	for a := range w.known {
		addrs = append(addrs, a.addr)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	addrs = slices.Compact(addrs)
	return addrs[:min(len(addrs), maxAddresses)]
}
