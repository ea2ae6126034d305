package negotiate

import (
	"context"
	"net"
	"net/netip"

	"github.com/rsock-go/rnet/internal/leaf/logging"
)

const errConcreteType = restriction("DialTCP returns a *net.TCPConn, which cannot have a path")

// DialKernel is net.Dialer.DialTCP, for options that may forbid TCP.
func DialKernel(ctx context.Context, networkName string, laddr, raddr netip.AddrPort, cfg DialConfig) (*net.TCPConn, error) {
	nw, ours := parseNetwork(networkName)
	if !ours || nw.transport != TCP {
		return cfg.Net.DialTCP(ctx, networkName, laddr, raddr) // which names the unknown network
	}
	why := new(Fallback)
	for _, transport := range fastTransports {
		why.add(causeOf(transport, errConcreteType))
	}
	at, err := cfg.place(nw)
	if err == nil && at.excluded[TCP] != nil {
		err = why.forbidden(at.excluded[TCP])
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: nw.name, Addr: net.TCPAddrFromAddrPort(raddr), Err: err}
	}
	tcp, err := withDescriptor(ctx, at.host, func() (*net.TCPConn, error) { return cfg.Net.DialTCP(ctx, networkName, laddr, raddr) })
	if err == nil {
		at.host.noteSocket(tcp)
		at.host.recordFallback(tcp, why, logging.Now)
	}
	return tcp, err
}
