package negotiate

import "slices"

// lines has each client's open offers, and its connections that are held for one, in
// the order of their arrival. An offer names no connection, but comes before its own.
// So a connection is held for as long as some offer is ahead of it. Comparing their
// counts would not do: an abandoned dial's two halves end at different times.
type lines struct {
	of map[client][]place
	// held counts the connections.
	held int
}

// A place is a connection's, or else that of the offer whose stream comes from port.
type place struct {
	member *member
	port   uint16
}

func (l *lines) hasOffer(c client) bool { return len(l.of[c]) > 0 }

func (l *lines) addOffer(c client, port uint16) { l.of[c] = append(l.of[c], place{port: port}) }

// removeOffer returns the connections that have no offer left to wait for. The
// caller removes them.
func (l *lines) removeOffer(c client, port uint16) (stranded []*member) {
	l.remove(c, place{port: port})
	return l.stranded(c)
}

// passOver forgets the offers ahead of m, which have kept it waiting in vain, so that
// they hold up nobody else. It returns what removeOffer does, m among them.
func (l *lines) passOver(m *member) (stranded []*member) {
	line := l.of[m.client]
	i := slices.Index(line, place{member: m})
	ahead := slices.DeleteFunc(line[:i], func(p place) bool { return p.member == nil })
	l.of[m.client] = slices.Concat(ahead, line[i:])
	return l.stranded(m.client)
}

func (l *lines) stranded(c client) (stranded []*member) {
	for _, p := range l.of[c] {
		if p.member == nil {
			break
		}
		stranded = append(stranded, p.member)
	}
	return stranded
}

func (l *lines) addMember(m *member) {
	l.of[m.client] = append(l.of[m.client], place{member: m})
	l.held++
}

// oldestMember is for a client that has one.
func (l *lines) oldestMember(c client) *member {
	return l.of[c][slices.IndexFunc(l.of[c], func(p place) bool { return p.member != nil })].member
}

func (l *lines) removeMember(m *member) {
	l.remove(m.client, place{member: m})
	l.held--
}

// remove takes the last of places that look alike, which strands nobody too soon.
func (l *lines) remove(c client, p place) {
	line := l.of[c]
	for i := range slices.Backward(line) {
		if line[i] == p {
			line = slices.Delete(line, i, i+1)
			break
		}
	}
	if l.of[c] = line; len(line) == 0 {
		delete(l.of, c)
	}
}
