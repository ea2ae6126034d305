//go:build !unix

package usage

import "time"

// CPU is zero on this system.
func CPU() time.Duration { return 0 }
