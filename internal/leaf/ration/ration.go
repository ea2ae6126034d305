// Package ration keeps rnet to a share of each limit on the process, and leaves
// the rest to the program. The limits can change while the process runs.
package ration

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// A share is one of this many parts of its limit.
	parts = 8
	// leastMemory lets one busy link work under any limit.
	leastMemory = 24 << 20

	unlimited = math.MaxInt64
)

// The rations of this process.
var (
	// Descriptors is a share of RLIMIT_NOFILE.
	Descriptors = New(func() int64 { return descriptorLimit() / parts })
	// ListenerDescriptors is the half of that share which listeners may reserve.
	ListenerDescriptors = New(func() int64 { return Descriptors.Share() / 2 })
	// AddressSpace is a share of RLIMIT_AS, or of all that a 32-bit process has, in bytes.
	AddressSpace = New(func() int64 { return addressLimit() / parts })
	// Mappings is a share of vm.max_map_count.
	Mappings = New(func() int64 { return mappingLimit.get() / parts })
	// Memory is a share of the cgroup's limit, the host's memory or what it will commit, in bytes.
	Memory = New(func() int64 { return max(memoryLimit.get()/parts, leastMemory) })
)

// A Ration counts what rnet holds of one resource.
type Ration struct {
	share func() int64
	used  atomic.Int64
	// spared is until when nothing may be taken, counted from began.
	spared atomic.Int64
}

// New returns a ration that asks share for its size.
func New(share func() int64) *Ration { return &Ration{share: share} }

// Take counts n more, unless that would pass the share or the ration is spared.
func (r *Ration) Take(n int64) bool {
	if r.Spared() {
		return false
	}
	share := r.share()
	for {
		used := r.used.Load()
		if n > share-used {
			return false
		}
		if r.used.CompareAndSwap(used, used+n) {
			return true
		}
	}
}

// Charge counts n that are already spent, even past the share.
func (r *Ration) Charge(n int64) {
	if r.used.Add(n); n > 0 && r.Over() {
		Alert()
	}
}

// Spare has Take fail for a while, so that what has been given up is not taken again at once.
func (r *Ration) Spare(d time.Duration) { r.spared.Store(int64(time.Since(began) + d)) }

// Spared reports whether that while lasts.
func (r *Ration) Spared() bool {
	until := r.spared.Load()
	if until != 0 && int64(time.Since(began)) >= until {
		r.spared.CompareAndSwap(until, 0)
		return false
	}
	return until != 0
}

// Give returns n that were taken or charged.
func (r *Ration) Give(n int64) { r.used.Add(-n) }

// Over reports whether more than the share is used.
func (r *Ration) Over() bool { return r.Used() > r.Share() }

// FarOver reports whether the share is passed by a quarter.
func (r *Ration) FarOver() bool { return r.Used()/5*4 > r.Share() }

// Used returns what is taken or charged.
func (r *Ration) Used() int64 { return r.used.Load() }

// Share returns how much may be taken. It can cost a system call, as can Take and Over.
func (r *Ration) Share() int64 { return r.share() }
