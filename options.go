package rnet

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/negotiate"
)

// multipath is what SetMultipathTCP was told. Until then package net decides.
type multipath struct{ set, use bool }

// options converts the fields that Dialer and ListenConfig both have.
func (d *Dialer) options() negotiate.Options {
	transports := make([]negotiate.Transport, len(d.Transports))
	for i, t := range d.Transports {
		transports[i] = negotiate.Transport(t)
	}
	return negotiate.Options{
		Transports: transports,
		ShmDir:     d.ShmDir,
		FabricAddr: d.FabricAddr,
		Stream: stack.Config{
			ReadBuffer:      d.ReadBuffer,
			WriteBuffer:     d.WriteBuffer,
			SpinTime:        d.SpinTime,
			KeepAlive:       d.KeepAlive,
			KeepAliveConfig: d.KeepAliveConfig,
			Path:            ibv.Path{Device: d.Device, Port: d.Port, TrafficClass: d.TrafficClass, AckTimeout: d.AckTimeout},
		},
	}
}
