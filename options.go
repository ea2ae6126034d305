package rnet

import (
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

// sharedFields are those that Dialer and ListenConfig both have. They are not
// embedded there, so that a composite literal can name them.
type sharedFields struct {
	keepAlive       time.Duration
	keepAliveConfig net.KeepAliveConfig
	transports      []Transport
	device          string
	port            int
	trafficClass    uint8
	readBuffer      int
	writeBuffer     int
	spinTime        time.Duration
	ackTimeout      time.Duration
	fabricAddr      func(netip.Addr) netip.Addr
}

func (f sharedFields) options() negotiate.Options {
	transports := make([]negotiate.Transport, len(f.transports))
	for i, t := range f.transports {
		transports[i] = negotiate.Transport(t)
	}
	return negotiate.Options{
		Transports: transports,
		FabricAddr: f.fabricAddr,
		Stream: rsock.Config{
			ReadBuffer:      f.readBuffer,
			WriteBuffer:     f.writeBuffer,
			SpinTime:        f.spinTime,
			KeepAlive:       f.keepAlive,
			KeepAliveConfig: f.keepAliveConfig,
			Path:            ibv.Path{Device: f.device, Port: f.port, TrafficClass: f.trafficClass, AckTimeout: f.ackTimeout},
		},
	}
}
