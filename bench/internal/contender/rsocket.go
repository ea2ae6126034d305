//go:build linux && !nordma && (amd64 || arm64)

package contender

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
)

var loadRsockets = sync.OnceValues(func() (*socketAPI, error) { return loadSocketAPI("librdmacm.so.1", "r") })

func listenRsocket(ip string) (net.Listener, error) {
	api, err := loadRsockets()
	if err != nil {
		return nil, err
	}
	return api.listenOn(ip)
}

func dialRsocket(address string) (net.Conn, error) {
	api, err := loadRsockets()
	if err != nil {
		return nil, err
	}
	return api.dial(address)
}

// A socketAPI is the BSD socket calls of a C library. rsockets has them with
// libc's signatures and an "r" in front.
type socketAPI struct {
	socket, bind, listen, getsockname, accept, connect, send, recv, close cFunc
}

type cFunc struct {
	name    string
	address uintptr
	errno   func() *int32
}

func loadSocketAPI(library, prefix string) (*socketAPI, error) {
	runtime.LockOSThread() // the message of a failure belongs to the thread
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(library, purego.RTLD_NOW)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	var errno func() *int32
	purego.RegisterLibFunc(&errno, handle, "__errno_location")
	find := func(name string) cFunc {
		address, missing := purego.Dlsym(handle, prefix+name)
		err = errors.Join(err, missing)
		return cFunc{prefix + name, address, errno}
	}
	api := &socketAPI{
		socket: find("socket"), bind: find("bind"), listen: find("listen"), getsockname: find("getsockname"),
		accept: find("accept"), connect: find("connect"), send: find("send"), recv: find("recv"), close: find("close"),
	}
	return api, err
}

// call keeps to one thread, because errno belongs to the thread.
//
//go:uintptrescapes
func (f *cFunc) call(args ...uintptr) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for {
		result, _, _ := purego.SyscallN(f.address, args...)
		if n := int32(result); n >= 0 {
			return int(n), nil
		}
		if errno := syscall.Errno(*f.errno()); errno != syscall.EINTR {
			return 0, os.NewSyscallError(f.name, errno)
		}
	}
}

// A sockaddr is a sockaddr_in or a sockaddr_in6.
type sockaddr [syscall.SizeofSockaddrInet6]byte

func newSockaddr(addr netip.AddrPort) (sa *sockaddr, family, size uintptr) {
	sa = new(sockaddr)
	family, size, offset := syscall.AF_INET, syscall.SizeofSockaddrInet4, 4
	if addr.Addr().Is6() {
		family, size, offset = syscall.AF_INET6, syscall.SizeofSockaddrInet6, 8
	}
	binary.NativeEndian.PutUint16(sa[0:], uint16(family))
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	copy(sa[offset:], addr.Addr().AsSlice())
	return sa, family, size
}

// open makes a socket, and binds or connects it.
func (api *socketAPI) open(addr netip.AddrPort, attach *cFunc) (*cSocket, error) {
	sa, family, size := newSockaddr(addr)
	fd, err := api.socket.call(family, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	s := &cSocket{api, uintptr(fd), addr}
	if _, err := attach.call(s.fd, uintptr(unsafe.Pointer(sa)), size); err != nil {
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func (api *socketAPI) dial(address string) (net.Conn, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	s, err := api.open(addr, &api.connect)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (api *socketAPI) listenOn(ip string) (net.Listener, error) {
	addr, err := netip.ParseAddr(ip)
	if err != nil {
		return nil, err
	}
	s, err := api.open(netip.AddrPortFrom(addr, 0), &api.bind)
	if err != nil {
		return nil, err
	}
	var bound sockaddr
	size := uint32(len(bound))
	if _, err = api.listen.call(s.fd, syscall.SOMAXCONN); err == nil {
		_, err = api.getsockname.call(s.fd, uintptr(unsafe.Pointer(&bound)), uintptr(unsafe.Pointer(&size)))
	}
	if err != nil {
		_ = s.Close()
		return nil, err
	}
	s.server = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(bound[2:]))
	return s, nil
}

// A cSocket is a blocking socket, listening or connected. Close frees C memory,
// so it must not overlap another call.
type cSocket struct {
	api    *socketAPI
	fd     uintptr
	server netip.AddrPort // the only address that it reports
}

func (s *cSocket) Accept() (net.Conn, error) {
	fd, err := s.api.accept.call(s.fd, 0, 0)
	if err != nil {
		return nil, err
	}
	return &cSocket{s.api, uintptr(fd), s.server}, nil
}

func (s *cSocket) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := s.api.recv.call(s.fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0)
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (s *cSocket) Write(p []byte) (sent int, err error) {
	for n := 0; sent < len(p) && err == nil; sent += n {
		n, err = s.api.send.call(s.fd, uintptr(unsafe.Pointer(&p[sent])), uintptr(len(p)-sent), 0)
	}
	return sent, err
}

func (s *cSocket) Close() error {
	_, err := s.api.close.call(s.fd)
	return err
}

func (s *cSocket) Addr() net.Addr                   { return net.TCPAddrFromAddrPort(s.server) }
func (s *cSocket) LocalAddr() net.Addr              { return s.Addr() }
func (s *cSocket) RemoteAddr() net.Addr             { return s.Addr() }
func (s *cSocket) SetDeadline(time.Time) error      { return os.ErrNoDeadline }
func (s *cSocket) SetReadDeadline(time.Time) error  { return os.ErrNoDeadline }
func (s *cSocket) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }
