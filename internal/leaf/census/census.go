// Package census counts the verbs objects that are open in this process, so
// that tests can prove that every one comes back.
package census

import "sync/atomic"

// Kind is a kind of verbs object.
type Kind int

// The kinds that every provider counts.
const (
	Device Kind = iota
	Listener
	Endpoint
	PD
	MR
	CQ
	SRQ
	QP
	// Kinds is their number.
	Kinds
)

var (
	names = [Kinds]string{"device", "listener", "endpoint", "PD", "MR", "CQ", "SRQ", "QP"}
	open  [Kinds]atomic.Int64
)

func (k Kind) String() string { return names[k] }

// Opened records a new object.
func Opened(k Kind) { open[k].Add(1) }

// Closed records the end of one.
func Closed(k Kind) { open[k].Add(-1) }

// Open returns the number of open objects by the name of their kind, leaving
// out kinds that have none.
func Open() map[string]int64 {
	counts := map[string]int64{}
	for k := range open {
		if n := open[k].Load(); n != 0 {
			counts[names[k]] = n
		}
	}
	return counts
}
