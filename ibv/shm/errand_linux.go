package shm

import "sync/atomic"

// An errand is work that has a goroutine only while it is to be done. Its runs
// never overlap, and one begins after each kick.
type errand struct {
	// kicks counts those that no finished run has covered. It is one too high until start.
	kicks atomic.Int64
	loop  func()
}

func (e *errand) init(run func()) {
	e.kicks.Store(1)
	e.loop = func() {
		for kicks := e.kicks.Load(); kicks > 0; kicks = e.kicks.Add(-kicks) {
			run()
		}
	}
}

// start begins the first run, which stands for the kicks so far.
func (e *errand) start() { go e.loop() }

func (e *errand) kick() {
	if e.kicks.Add(1) == 1 {
		go e.loop()
	}
}
