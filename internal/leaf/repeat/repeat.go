// Package repeat calls a function at intervals, with no goroutine in between.
package repeat

import (
	"sync"
	"time"
)

// Every calls f after each period for as long as it returns true. Once stop has
// returned, f is not running and will not run.
func Every(period time.Duration, f func() (again bool)) (stop func()) {
	var mu sync.Mutex
	var timer *time.Timer // nil once stopped
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(period, func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil && f() {
			timer.Reset(period)
		}
	})
	return sync.OnceFunc(func() {
		mu.Lock()
		defer mu.Unlock()
		timer.Stop()
		timer = nil
	})
}
