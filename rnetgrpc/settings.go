package rnetgrpc

import (
	"cmp"
	"math"
	"time"
)

const (
	// streamWindow lets the largest message that gRPC takes by default go without a pause.
	streamWindow = 4 << 20
	// connWindow is the most that gRPC's own windows grow to.
	connWindow = 16 << 20
	// streamWorkers does not follow the cores: one read brings a burst of calls,
	// and each that finds no worker idle gets a new goroutine.
	streamWorkers = 64

	// These are gRPC's.
	defaultKeepaliveTimeout = 20 * time.Second
	keepaliveNever          = time.Duration(math.MaxInt64)
)

// userTimeoutFor returns the TCP_USER_TIMEOUT that gRPC would set, or 0 for none.
func userTimeoutFor(interval, timeout time.Duration) time.Duration {
	if interval == keepaliveNever {
		return 0
	}
	return cmp.Or(timeout, defaultKeepaliveTimeout)
}
