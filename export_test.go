package rnet

import (
	"context"
	"net"

	"github.com/rsock-go/rnet/internal/negotiate"
)

// DialOn is Dial on a host other than the process's.
func DialOn(h *negotiate.Host, d Dialer, network, address string) (net.Conn, error) {
	cfg := d.config()
	cfg.Host = h
	return negotiate.Dial(context.Background(), network, address, cfg)
}

// ListenOn is Listen on a host other than the process's.
func ListenOn(h *negotiate.Host, lc ListenConfig, network, address string) (net.Listener, error) {
	cfg := lc.config()
	cfg.Host = h
	return negotiate.Listen(context.Background(), network, address, cfg)
}
