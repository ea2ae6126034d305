package anchor

import "net"

// KernelConnOf returns what [NewSocket] was given for h. It remains h's alone to use.
func KernelConnOf(h *Handle) *net.TCPConn {
	if socket, ok := h.conn.socket.(interface{ KernelConn() *net.TCPConn }); ok {
		return socket.KernelConn()
	}
	return nil
}
