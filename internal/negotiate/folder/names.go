package folder

import (
	"crypto/rand"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
)

const (
	socketPrefix = "rnet-"
	// newSuffix ends the name of a socket that is being made, and bareSuffix a sign
	// whose listener forbids TCP.
	newSuffix, bareSuffix = ".new", ".bare"
)

// A token sets one socket's names apart from those of every other, past or future.
// So a name that has been found dead can never be a live one.
type token [16]byte

func newToken() (t token) {
	_, _ = rand.Read(t[:]) // never fails
	return t
}

func (t token) name() string { return socketPrefix + hex.EncodeToString(t[:]) }

func parseToken(name string) (t token, ok bool) {
	if digits := strings.TrimPrefix(name, socketPrefix); len(digits) == hex.EncodedLen(len(t)) {
		_, _ = hex.Decode(t[:], []byte(digits))
	}
	return t, t.name() == name
}

// A sign is a further name of a socket, which says that it answers for an address.
type sign struct {
	addr  netip.AddrPort
	token token
	bare  bool
}

func (s sign) name() string {
	name := s.token.name() + "@" + s.addr.String()
	if s.bare {
		name += bareSuffix
	}
	return name
}

func parseSign(name string) (s sign, ok bool) {
	socket, rest, _ := strings.Cut(name, "@")
	if s.token, ok = parseToken(socket); !ok {
		return s, false
	}
	rest, s.bare = strings.CutSuffix(rest, bareSuffix)
	s.addr, _ = netip.ParseAddrPort(rest)
	return s, s.addr.IsValid() && s.name() == name
}

// isOurs reports whether some rnet process may have made the name.
func isOurs(name string) bool {
	_, isSocket := parseToken(strings.TrimSuffix(name, newSuffix))
	_, isSign := parseSign(name)
	return isSocket || isSign
}

// addressIn returns the text that would be the address, if name were a sign.
func addressIn(name string) string {
	_, rest, _ := strings.Cut(name, "@")
	return strings.TrimSuffix(rest, bareSuffix)
}

// Signs are those for one address in one folder.
type Signs struct {
	listing *listing
	// names are not parsed yet.
	names []string
}

// Equal reports whether no listener has come or gone between the two.
func (s Signs) Equal(other Signs) bool { return slices.Equal(s.names, other.names) }
