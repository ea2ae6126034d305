package anchor

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A blank is a socket that never has bytes and takes none, so connections can share
// it. It stands in where there is nothing to show, and costs no system call.
type blank struct {
	fd      int
	showing atomic.Pointer[showing]
}

var blanks struct {
	sync.Mutex
	// idle has at most as many as have been in use at once. wanted says that they are kept.
	idle   []*blank
	wanted bool
	// watched are the descriptors that ReadDiverted knows. It is replaced, and never changed.
	watched atomic.Pointer[[]*blank]
}

func takeBlank() (*blank, error) {
	blanks.Lock()
	defer blanks.Unlock()
	if last := len(blanks.idle) - 1; last >= 0 {
		b := blanks.idle[last]
		blanks.idle = blanks.idle[:last]
		return b, nil
	}
	fd, err := openBlank()
	if err != nil {
		return nil, err
	}
	return watchDescriptor(fd), nil
}

func (b *blank) release() {
	blanks.Lock()
	defer blanks.Unlock()
	if blanks.wanted {
		blanks.idle = append(blanks.idle, b)
	} else {
		b.close()
	}
}

func (b *blank) close() {
	b.unwatch()
	closeDescriptor(b.fd)
}

// keepBlanks says whether the process has an anchor.
func keepBlanks(wanted bool) {
	blanks.Lock()
	defer blanks.Unlock()
	for _, b := range blanks.idle {
		b.close()
	}
	blanks.idle, blanks.wanted = nil, wanted
}

// watchDescriptor and unwatch need the lock.
func watchDescriptor(fd int) *blank {
	b := &blank{fd: fd}
	blanks.watched.Store(new(append(slices.Clone(watchedDescriptors()), b)))
	return b
}

func (b *blank) unwatch() {
	blanks.watched.Store(new(slices.DeleteFunc(slices.Clone(watchedDescriptors()), func(other *blank) bool { return other == b })))
}

func watchedDescriptors() []*blank {
	if watched := blanks.watched.Load(); watched != nil {
		return *watched
	}
	return nil
}

// watchStandIn lets ReadDiverted find s by a stand-in's descriptor, until stop.
func watchStandIn(fd int, s *showing) (stop func()) {
	blanks.Lock()
	defer blanks.Unlock()
	b := watchDescriptor(fd)
	b.showing.Store(s)
	return func() {
		blanks.Lock()
		defer blanks.Unlock()
		b.unwatch()
	}
}

// showingOf returns the call whose function has fd, or nil.
func showingOf(fd int) *showing {
	for _, b := range watchedDescriptors() {
		if b.fd == fd {
			return b.showing.Load()
		}
	}
	return nil
}
