// Package check holds the checks of arguments that the contract of package ibv
// makes common to the providers. Every refusal matches EINVAL. The simulator
// does not use it, so that it stays a second reading of the contract.
package check

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

const (
	// DefaultBacklog is what a Backlog of zero stands for.
	DefaultBacklog = 1024
	// maxRetry is one short of the field's range, as Soft-RoCE takes 7 for endless.
	maxRetry = 6
)

// Range checks that low <= value <= high.
func Range(what string, value, low, high int) error {
	if value < low || value > high {
		return fmt.Errorf("%s is %d, outside %d to %d: %w", what, value, low, high, syscall.EINVAL)
	}
	return nil
}

// Listen checks the arguments of Provider.Listen.
func Listen(addr netip.AddrPort, opts ibv.ListenOptions) error {
	if !addr.IsValid() {
		return fmt.Errorf("no address to listen on: %w", syscall.EINVAL)
	}
	return Range("Backlog", opts.Backlog, 0, math.MaxInt)
}

// ConnParams checks the terms of a request or of its answer.
func ConnParams(params ibv.ConnParams) error {
	return errors.Join(
		Range("private data length", len(params.PrivateData), 0, ibv.MaxPrivateData),
		Range("Retry", int(params.Retry), 0, maxRetry),
		Range("RNRRetry", int(params.RNRRetry), 0, ibv.EndlessRNRRetry))
}

// CQ checks a completion queue against the device's limits.
func CQ(cfg ibv.CQConfig, device ibv.DeviceAttr) error {
	return errors.Join(
		Range("CQ size", cfg.Entries, 1, device.MaxCQEntries),
		Range("completion vector", cfg.Vector, 0, device.CompletionVectors-1))
}

// SendQueue checks a queue pair's send queue against the device's limits.
func SendQueue(cfg ibv.QPConfig, device ibv.DeviceAttr) error {
	return errors.Join(
		Range("send depth", cfg.SendDepth, 1, device.MaxSendDepth),
		Range("gather list length", cfg.MaxSGE, 0, device.MaxSGE))
}
