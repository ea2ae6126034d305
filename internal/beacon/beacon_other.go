//go:build !linux

package beacon

import "iter"

// A Beacon needs Linux's /proc, as do marks and notes. Elsewhere they show nothing.
type Beacon struct{}

func New(iter.Seq[Conn]) *Beacon { return nil }
func (*Beacon) Use(int)          {}
func (Mark) Put(int)             {}
func (Mark) Explain(error)       {}
