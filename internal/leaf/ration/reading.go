package ration

import (
	"sync/atomic"
	"time"
)

// maxAge is how long a limit that comes from a file is kept.
const maxAge = 10 * time.Second

var (
	began        = time.Now()
	mappingLimit = reading{read: readMappingLimit}
	memoryLimit  = reading{read: readMemoryLimit}
)

// A reading keeps a limit that is dear to read. The last one stands while the
// process is short of descriptors.
type reading struct {
	read   func() (limit int64, known bool)
	latest atomic.Int64 // zero until one is known
	due    atomic.Int64 // counted from began
}

func (r *reading) get() int64 {
	now, due := time.Since(began), r.due.Load()
	if r.latest.Load() == 0 || int64(now) >= due && r.due.CompareAndSwap(due, int64(now+maxAge)) {
		limit, known := r.read()
		if !known && r.latest.Load() == 0 {
			return limit
		}
		if known {
			r.latest.Store(limit)
		}
	}
	return r.latest.Load()
}
