package negotiate

import (
	"bytes"
	"net"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
)

// A standingInvitation lets a listener greet, once it has promised to.
type standingInvitation interface {
	// end is called once. Unless a listener has answered, none will greet. g may be nil.
	end(g *greeting) (answered bool)
}

func (i *invitation) end(*greeting) (answered bool) { return i.withdraw() }

// A greetedSocket is the anchor of a dial to a shared port. Its first bytes may be a
// greeting, which it takes out as soon as it arrives.
type greetedSocket struct {
	anchor.Socket
	tcp *net.TCPConn
	// settled is closed once all further bytes are the stream's. greeting and wasReset
	// say what came first, and do not change after that.
	settled  chan struct{}
	greeting *greeting
	wasReset bool

	mu        sync.Mutex
	isSettled bool
	// invitation is set while it stands. If none could, lapses is when no greeting can come any more.
	invitation standingInvitation
	lapses     time.Time
	fileWait   time.Duration
	// answered says that a listener has promised the greeting.
	answered  bool
	dropped   int
	onGreeted func(*greeting)
}

func (a *attempt) newGreetedSocket() (*greetedSocket, error) {
	s := &greetedSocket{tcp: a.tcp, settled: make(chan struct{}), lapses: time.Now().Add(a.host.afarWait), fileWait: a.host.fileWait}
	if s.invitation = a.invite(); a.knocks == nil && !a.mark.invites() {
		// If a later packet ends the listener's handshake, the connection seems younger there than it is.
		clearMark(a.tcp, a.dst.Addr().Is4())
	}
	var err error
	if s.Socket, err = anchor.NewSocket(a.tcp); err != nil {
		s.withdraw()
	}
	return s, err
}

// whenGreeted runs f in a goroutine of its own, once a greeting has come.
func (s *greetedSocket) whenGreeted(f func(*greeting)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.onGreeted = f; s.greeting != nil {
		go s.followGreeting()
	}
}

func (s *greetedSocket) followGreeting() {
	s.onGreeted(s.greeting)
	s.withdraw()
}

// look takes the greeting if it is there, and reports whether s is settled. It
// leaves a pending error for Read to find.
func (s *greetedSocket) look() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isSettled {
		return true
	}
	count, ended := arrived(s.tcp)
	if count == 0 && !ended {
		return false
	}
	var front []byte
	if count > 0 {
		front = make([]byte, greetingSize)
		n, _ := s.Socket.Peek(front)
		front = front[:n]
	}
	// No proxy, which alone splits the magic, passes a mark on.
	if bytes.HasPrefix(front, []byte(greetingMagic)) {
		if len(front) < greetingSize && !ended {
			return false
		}
		s.dropped, _ = s.Socket.Read(front)
		if g, err := decodeGreeting(front); err == nil {
			if s.greeting = &g; s.onGreeted != nil {
				go s.followGreeting()
			}
		}
	}
	s.wasReset = count == 0 && isSevered(s.tcp)
	s.settle()
	return true
}

func (s *greetedSocket) settle() {
	if s.greeting == nil && s.invitation != nil {
		s.invitation.end(nil)
		s.invitation = nil
	}
	if !s.isSettled {
		s.isSettled = true
		close(s.settled)
	}
}

// withdraw settles s, unless the greeting is on its way or cannot be ruled out.
func (s *greetedSocket) withdraw() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.invitation != nil {
		s.answered, s.invitation = s.invitation.end(s.greeting), nil
		if !s.answered {
			s.settle()
		}
	}
}

func (s *greetedSocket) KernelConn() *net.TCPConn { return s.tcp }

func (s *greetedSocket) Due() bool { return !s.look() }

func (s *greetedSocket) RuleOut() error {
	if s.look() {
		return nil
	}
	if s.withdraw(); s.look() {
		return nil
	}
	s.mu.Lock()
	wait, answered := time.Until(s.lapses), s.answered
	if s.mu.Unlock(); answered {
		wait = s.fileWait
	}
	select {
	case <-s.settled:
	case <-time.After(wait):
	}
	if !s.look() && answered {
		return errGreetingDue
	}
	return nil
}

func (s *greetedSocket) Watch(report func(anchor.Events)) error {
	return s.Socket.Watch(func(events anchor.Events) {
		if events.Readable {
			s.look()
		}
		report(events)
	})
}

func (s *greetedSocket) Read(p []byte) (int, error) {
	if !s.look() {
		return 0, anchor.ErrWouldBlock
	}
	return s.Socket.Read(p)
}

func (s *greetedSocket) Peek(p []byte) (int, error) {
	if !s.look() {
		return 0, anchor.ErrWouldBlock
	}
	return s.Socket.Peek(p)
}

func (s *greetedSocket) Traffic() anchor.Traffic {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.Socket.Traffic()
	t.Read -= int64(s.dropped)
	return t
}

// Close keeps the greeting from resetting the connection.
func (s *greetedSocket) Close() error {
	s.withdraw()
	s.mu.Lock()
	if !s.isSettled && (s.answered || time.Now().Before(s.lapses)) {
		outlastGreeting(s.tcp)
	}
	s.settle()
	s.mu.Unlock()
	return s.Socket.Close()
}
