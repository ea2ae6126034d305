package shm

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// A spare is one descriptor for all of a provider's listeners. They give it up when
// descriptors run out, so that they can still accept a dialer and tell it why.
type spare struct {
	mu    sync.Mutex
	users int
	held  bool
	fd    int
}

func (s *spare) addUser() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.open(); err != nil {
		return err
	}
	if s.users++; s.users == 1 {
		ration.Descriptors.Charge(1)
	}
	return nil
}

func (s *spare) removeUser() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users == 0 {
		s.close()
		ration.Descriptors.Give(1)
	}
}

// giveUp says whether it has freed a descriptor.
func (s *spare) giveUp() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.close()
}

// regain takes a descriptor again, if there is one.
func (s *spare) regain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.open()
}

func (s *spare) open() (err error) {
	if !s.held {
		s.fd, err = openSocket(unix.SOCK_DGRAM)
		s.held = err == nil
	}
	return err
}

func (s *spare) close() (wasHeld bool) {
	if wasHeld, s.held = s.held, false; wasHeld {
		closeAll(s.fd)
	}
	return wasHeld
}
