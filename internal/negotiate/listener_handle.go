package negotiate

import (
	"net"
	"os"
	"runtime"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/acceptqueue"
	"github.com/rsock-go/rnet/internal/leaf/optiononly"
)

// A listenerHandle is a program's hold on a listener.
type listenerHandle struct {
	*acceptqueue.Listener[net.Conn]
	listener *listener
}

func (h *listenerHandle) File() (*os.File, error) {
	defer runtime.KeepAlive(h)
	h.listener.share()
	return h.listener.tcp.File()
}

func (h *listenerHandle) SyscallConn() (syscall.RawConn, error) {
	raw, err := h.listener.tcp.SyscallConn()
	if err != nil {
		return nil, err
	}
	return &rawListener{raw, h}, nil
}

// A rawListener keeps its handle from the collector, which would close the socket.
type rawListener struct {
	syscall.RawConn
	handle *listenerHandle
}

// Control shares the port, if f may copy the descriptor.
func (r *rawListener) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.handle)
	if !optiononly.Func(f) {
		r.handle.listener.share()
	}
	return r.RawConn.Control(f)
}
