// Package confine limits the CPU and the descriptors that a process may use, as
// taskset, ulimit and container runtimes do.
package confine

import (
	"errors"
	"fmt"
)

// ErrUnavailable is matched when this host cannot confine a process as asked.
var ErrUnavailable = errors.New("cannot confine a process here")

func unavailable(reason error) error { return fmt.Errorf("%w: %w", ErrUnavailable, reason) }

// A Limit is where a process runs, and with what. The zero Limit leaves it as it is.
type Limit struct {
	Cores       []int  `json:",omitzero"`
	Cgroup      string `json:",omitzero"` // a directory from [NewQuota]
	Descriptors int    `json:",omitzero"` // both the soft and the hard limit, as ulimit -n sets them
}

// IsZero reports whether the limit changes nothing.
func (l Limit) IsZero() bool { return len(l.Cores) == 0 && l.Cgroup == "" && l.Descriptors == 0 }
