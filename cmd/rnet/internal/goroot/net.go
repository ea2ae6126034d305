package goroot

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"
)

const (
	isFront     = "fd.rnetSocket != nil"
	isConnFront = "fd.rnetConn != nil"
)

// netDiversions are the calls on a socket that rnet takes. inject/net.go.txt has the rest.
var netDiversions = []diversion{
	{"(fd *netFD) Close() error", isFront, "fd.rnetSocket.Close()"},
	{"(fd *netFD) dup() (f *os.File, err error)", isFront, "fd.rnetSocket.File()"},
	{"(fd *netFD) SetDeadline(t time.Time) error", isFront, "fd.rnetSocket.SetDeadline(t)"},
	{"(ln *TCPListener) accept() (*TCPConn, error)", "ln.fd.rnetSocket != nil", "ln.rnetAccept()"},
	{"(l *TCPListener) SyscallConn() (syscall.RawConn, error)", "err := l.rnetYield(); err != nil", "nil, err"},

	{"(fd *netFD) Read(p []byte) (n int, err error)", isConnFront, "fd.rnetConn.Read(p)"},
	{"(fd *netFD) Write(p []byte) (nn int, err error)", isConnFront, "fd.rnetConn.Write(p)"},
	{"(fd *netFD) writeBuffers(v *Buffers) (n int64, err error)", isConnFront, "fd.rnetWriteBuffers(v)"},
	{"(fd *netFD) shutdown(how int) error", isConnFront, "fd.rnetConn.Shutdown(how)"},
	{"(fd *netFD) SetReadDeadline(t time.Time) error", isConnFront, "fd.rnetConn.SetReadDeadline(t)"},
	{"(fd *netFD) SetWriteDeadline(t time.Time) error", isConnFront, "fd.rnetConn.SetWriteDeadline(t)"},

	{"setLinger(fd *netFD, sec int) error", isConnFront, "fd.rnetConn.SetLinger(sec)"},
	{"setNoDelay(fd *netFD, noDelay bool) error", isConnFront, "fd.rnetConn.SetNoDelay(noDelay)"},
	{"setReadBuffer(fd *netFD, bytes int) error", isConnFront, "fd.rnetConn.SetReadBuffer(bytes)"},
	{"setWriteBuffer(fd *netFD, bytes int) error", isConnFront, "fd.rnetConn.SetWriteBuffer(bytes)"},
	{"setKeepAlive(fd *netFD, keepalive bool) error", isConnFront, "fd.rnetConn.SetKeepAlive(keepalive)"},
	{"setKeepAliveIdle(fd *netFD, d time.Duration) error", isConnFront, "fd.rnetConn.SetKeepAlivePeriod(d)"},
	{"(c *TCPConn) SetKeepAliveConfig(config KeepAliveConfig) error", "c.ok() && c.fd.rnetConn != nil", "c.rnetSetKeepAliveConfig(config)"},
	{"isUsingMultipathTCP(fd *netFD) bool", isConnFront, "isUsingMultipathTCP(fd.rnetOwner)"},

	// Through these, splice and sendfile would pass the path by.
	{"(c *TCPConn) readFrom(r io.Reader) (int64, error)", "c.fd.rnetConn != nil || rnetDiverts(r)", "c.rnetReadFrom(r)"},
	{"(c *TCPConn) writeTo(w io.Writer) (int64, error)", "c.fd.rnetConn != nil", "c.rnetWriteTo(w)"},
	{"(c *rawConn) PollFD() *poll.FD", "c.ok() && c.fd.rnetSocket != nil", "nil"},

	{"(c *rawConn) Control(f func(uintptr)) error", "c.ok() && c.fd.rnetSocket != nil", "c.fd.rnetControl(f)"},
	{"(c *rawConn) Read(f func(uintptr) bool) error", "c.ok() && c.fd.rnetConn != nil", `c.fd.rnetError("raw-read", c.fd.rnetConn.RawRead(f))`},
	{"(c *rawConn) Write(f func(uintptr) bool) error", "c.ok() && c.fd.rnetConn != nil", `c.fd.rnetError("raw-write", c.fd.rnetConn.RawWrite(f))`},
}

// socketMakers get the prefix kernel_, and the injected file has functions of their names.
var socketMakers = []string{
	"(sd *sysDialer) doDialTCPProto(ctx context.Context, laddr, raddr *TCPAddr, proto int) (*TCPConn, error)",
	"(sl *sysListener) listenTCPProto(ctx context.Context, laddr *TCPAddr, proto int) (*TCPListener, error)",
	"fileListener(f *os.File) (Listener, error)",
}

// neverOnFronts are the other functions that use a netFD's descriptor. A front reaches none of them.
var neverOnFronts = strings.Fields(`
	netFD.init netFD.connect netFD.dial netFD.listenStream netFD.listenDatagram

	netFD.accept sendFile spliceFrom spliceTo setKeepAliveInterval setKeepAliveCount hasFallenBack isUsingMPTCPProto

	netFD.readFrom netFD.readFromInet4 netFD.readFromInet6 netFD.readMsg netFD.readMsgInet4 netFD.readMsgInet6
	netFD.writeTo netFD.writeToInet4 netFD.writeToInet6 netFD.writeMsg netFD.writeMsgInet4 netFD.writeMsgInet6
	joinIPv4Group setIPv4MulticastInterface setIPv4MulticastLoopback joinIPv6Group setIPv6MulticastInterface setIPv6MulticastLoopback
`)

func patchNet(root string, changed files) error {
	net, err := loadStd(root, "net", true)
	if err != nil {
		return err
	}
	if err := net.divert(netDiversions...); err != nil {
		return err
	}
	for _, signature := range socketMakers {
		f, fn, err := net.function(signature)
		if err != nil {
			return err
		}
		f.insert(fn.Name.Pos(), "kernel_")
	}
	if err := net.addField("netFD", "rnetFields"); err != nil {
		return err
	}
	// Any other use of the descriptor could move bytes behind rnet's back.
	for f, fn := range net.functions {
		diverted := slices.ContainsFunc(netDiversions, func(d diversion) bool { return d.signature == f.signature(fn) })
		if usesDescriptor(fn) && !diverted && !slices.Contains(neverOnFronts, nameOf(fn)) {
			return unrecognised("func %s in net/%s uses a socket's descriptor", nameOf(fn), f.name)
		}
	}
	net.save(changed, injection("net"))
	return nil
}

func usesDescriptor(fn *ast.FuncDecl) bool {
	for node := range ast.Preorder(fn) {
		if isDescriptor(node) {
			return true
		}
	}
	return false
}

func isDescriptor(node ast.Node) bool {
	selector, ok := node.(*ast.SelectorExpr)
	return ok && selector.Sel.Name == "pfd"
}

func nameOf(fn *ast.FuncDecl) string {
	if fn.Recv == nil {
		return fn.Name.Name
	}
	return strings.TrimPrefix(types.ExprString(fn.Recv.List[0].Type), "*") + "." + fn.Name.Name
}

func patchSyscall(root string, changed files) error {
	syscall, err := loadStd(root, "syscall", true)
	if err != nil {
		return err
	}
	err = syscall.divert(diversion{"Read(fd int, p []byte) (n int, err error)", "n, err, handled := rnetDivertedRead(fd, p); handled", "n, err"})
	syscall.save(changed, injection("syscall"))
	return err
}
