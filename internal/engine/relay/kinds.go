package relay

import (
	"bytes"
	"io"
	"io/fs"
	"net"
	"os"
	"reflect"
	"runtime"
	"strings"
	"syscall"
)

// These functions know the standard library's own types alone, and the wrappers
// that io.Copy gets from it. A program's wrapper may do anything in Read and Write.

// side is an io.Reader or an io.Writer.
type side any

// isWrapper reports whether s has a type of package pkg that hides a method of another.
func isWrapper(s side, pkg, prefix string) bool {
	t := reflect.TypeOf(s)
	return t != nil && t.PkgPath() == pkg && strings.HasPrefix(t.Name(), prefix)
}

type file interface {
	io.Seeker
	Stat() (fs.FileInfo, error)
}

// regularFile returns s and its size, or nil.
func regularFile(s side) (file, int64) {
	if _, bare := s.(*os.File); bare || isWrapper(s, "os", "fileWithout") {
		if f, ok := s.(file); ok {
			if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
				return f, info.Size()
			}
		}
	}
	return nil, 0
}

// storedIn returns how many bytes r has in a file or in memory. Such a reader can seek.
func storedIn(r io.Reader) int64 {
	switch r := r.(type) {
	case *bytes.Reader:
		return int64(r.Len())
	case *strings.Reader:
		return int64(r.Len())
	}
	if f, size := regularFile(r); size >= minDirect {
		if offset, err := f.Seek(0, io.SeekCurrent); err == nil {
			return size - offset
		}
	}
	return 0
}

// seekBack undoes the last n bytes read from a reader that has them stored.
func seekBack(r io.Reader, n int) {
	if limit, ok := r.(*io.LimitedReader); ok {
		r, limit.N = limit.R, limit.N+int64(n)
	}
	if seeker, ok := r.(io.Seeker); ok {
		_, _ = seeker.Seek(-int64(n), io.SeekCurrent)
	}
}

// A socket is a kernel's stream socket.
type socket struct {
	conn net.Conn
	raw  syscall.RawConn
}

// socketOf returns s as a socket, or nil.
func socketOf(s side) *socket {
	_, isTCP := s.(*net.TCPConn)
	_, isUnix := s.(*net.UnixConn)
	conn, ok := s.(interface {
		net.Conn
		syscall.Conn
	})
	if runtime.GOOS != "linux" || !ok || !isTCP && !isUnix && !isWrapper(s, "net", "tcpConnWithout") {
		return nil
	}
	raw, err := conn.SyscallConn()
	if err != nil || isUnix && (conn.LocalAddr() == nil || conn.LocalAddr().Network() != "unix") || !isKernels(raw) {
		return nil
	}
	return &socket{conn, raw}
}

// isKernels tells a descriptor that Go's poller has from one of a program that
// rnet go has built, whose stream may be on a path.
func isKernels(raw syscall.RawConn) bool {
	pollFD := reflect.ValueOf(raw).MethodByName("PollFD")
	return pollFD.IsValid() && !pollFD.Call(nil)[0].IsNil()
}

// failure is the error that the socket's own Read or Write would give.
func (s *socket) failure(op string, errno error) error {
	local := s.conn.LocalAddr()
	return &net.OpError{Op: op, Net: local.Network(), Source: local, Addr: s.conn.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}
