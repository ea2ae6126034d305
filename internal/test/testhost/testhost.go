// Package testhost runs package rnet on providers that a test chooses.
package testhost

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

// Use gives the whole process these providers, of which a nil one is
// unavailable. restore aborts what runs on them and brings the old ones back.
func Use(shm, rdma ibv.Provider, cfg rsock.StackConfig) (restore func()) {
	previous, host := negotiate.Default(), negotiate.NewHost(negotiate.HostConfig{SHM: shm, RDMA: rdma, Stack: cfg})
	negotiate.SetDefault(host)
	return func() {
		negotiate.SetDefault(previous)
		_ = host.Close()
	}
}
