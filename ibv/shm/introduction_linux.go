package shm

import (
	"crypto/rand"
	"os"

	"github.com/rsock-go/rnet/ibv"
)

// maxQuestions bounds the links that a dialer asks about in one rendezvous.
const maxQuestions = 2

// A token is the random name of a site, or of a link. It is no secret. Zero names nothing.
type token [26]byte

func newToken() (t token) {
	copy(t[:], rand.Text())
	return t
}

// tell sends one of the hellos that come before and after the making of a link.
func (s *socket) tell(subject token) error {
	return s.send(hello{versions: allVersions, subject: subject, need: s.need}.encode())
}

// hear waits for what the other end tells.
func (p *Provider) hear(s *socket) (token, error) {
	message, fds, err := s.receive()
	closePassed(fds)
	if err != nil {
		return token{}, err
	}
	h, err := parseWelcome(message, allVersions)
	if err == nil {
		err = p.admitSender(s)
	}
	s.peerNeed = h.need
	return h.subject, err
}

// awaitDialer returns once the dialer has answered or left.
func (ln *listener) awaitDialer(s *socket) error {
	for tick := 1; ; tick++ {
		if s.awaitMessage(ln.provider.rendezvousTick) {
			return nil
		}
		if tick == rendezvousTicks || tick >= crowdedTicks && ln.crowded.Load() {
			return os.ErrDeadlineExceeded
		}
	}
}

// introduce is the listener's half of the introduction. It ends when the listener
// has joined a link that the dialer has, or the dialer wants a new one.
func (ln *listener) introduce(s *socket) (joined bool, err error) {
	answer := ln.site.identity
	for range maxQuestions + 1 {
		if err := s.tell(answer); err != nil {
			return false, err
		}
		if err := ln.awaitDialer(s); err != nil {
			return false, err
		}
		asked, err := ln.provider.hear(s)
		if err != nil || asked == (token{}) {
			return false, err
		}
		if l := ln.site.find(linkKey{asked, s.process}); l != nil && ln.join(l) {
			return true, s.tell(asked)
		}
		answer = token{}
	}
	return false, violation("it asked about more than %d links", maxQuestions)
}

// ask has the listener at s join a link, and says whether it did. Anyone can claim a
// site's identity, so only the holder of a name can say which link leads to it.
func (p *Provider) ask(s *socket, link token) (joined bool, err error) {
	if err := s.tell(link); err != nil {
		return false, err
	}
	answer, err := p.hear(s)
	return err == nil && answer == link, err
}

// askForLink makes a link with the listener at its socket. The listener's last word
// says that the others of its site can find the link.
func (l *link) askForLink(o *ibv.Optional) error {
	if err := l.admitLink(o, l.socket.need); err != nil {
		return err
	}
	if err := l.socket.tell(token{}); err != nil {
		return err
	}
	if err := l.meetListener(); err != nil {
		return err
	}
	_, err := l.provider.hear(l.socket)
	return err
}
