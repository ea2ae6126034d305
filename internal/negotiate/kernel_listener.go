package negotiate

import (
	"context"
	"net"

	"github.com/rsock-go/rnet/internal/leaf/logging"
)

// A kernelListener serves network tcp where no other transport is bound. It
// needs no goroutine.
type kernelListener struct {
	SocketListener // a *net.TCPListener, without the methods that would bypass Admit

	host *Host
	cfg  ListenConfig
	why  *Fallback
}

func (l *kernelListener) Accept() (net.Conn, error) {
	for {
		conn, err := withDescriptor(context.Background(), l.host, l.SocketListener.Accept)
		if err != nil {
			return nil, err
		}
		tcp, _ := conn.(*net.TCPConn)
		if l.host.noteSocket(tcp); l.cfg.admits(addrPortOf(tcp.RemoteAddr())) {
			l.cfg.tune(tcp)
			l.host.recordFallback(tcp, l.why, logging.Now)
			return tcp, nil
		}
		reset(tcp)
	}
}
