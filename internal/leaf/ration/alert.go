package ration

import "sync"

var watchers sync.Map // of *func()

// Watch has each Alert call f, which must not block, until stop.
func Watch(f func()) (stop func()) {
	watchers.Store(&f, nil)
	return func() { watchers.Delete(&f) }
}

// Alert says that something may have to be given back.
func Alert() {
	for f := range watchers.Range {
		(*f.(*func()))()
	}
}
