package negotiate

import (
	"net"
	"time"
)

// A kernelListener serves network tcp where there is nothing to switch to. It
// needs no goroutine.
type kernelListener struct {
	host *Host
	cfg  ListenConfig
	tcp  *net.TCPListener
	why  *Fallback
}

func (l *kernelListener) Accept() (net.Conn, error) {
	for {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			return nil, err
		}
		if l.cfg.admits(addrPortOf(tcp.RemoteAddr())) {
			l.host.recordFallback(tcp, l.why)
			return tcp, nil
		}
		reset(tcp)
	}
}

func (l *kernelListener) SetDeadline(t time.Time) error { return l.tcp.SetDeadline(t) }

func (l *kernelListener) Addr() net.Addr { return l.tcp.Addr() }

func (l *kernelListener) Close() error { return l.tcp.Close() }
