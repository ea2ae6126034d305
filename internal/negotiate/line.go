package negotiate

import "slices"

// lines has each client's open offers, and its connections that are held for one, in
// the order of their arrival. An offer names no connection, but comes before its own.
// So a connection is held only while some offer is ahead of it. Comparing their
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
	// stale says that the offer has kept a connection waiting in vain.
	stale bool
}

func (l *lines) hasOffer(c client) bool { return len(l.of[c]) > 0 }

func (l *lines) hasFreshOffer(c client) bool {
	return slices.ContainsFunc(l.of[c], func(p place) bool { return p.member == nil && !p.stale })
}

func (l *lines) addOffer(c client, port uint16) { l.of[c] = append(l.of[c], place{port: port}) }

// removeOffer returns the connections that have no offer left to wait for. The
// caller removes them.
func (l *lines) removeOffer(c client, port uint16) (stranded []*member) {
	l.remove(c, nil, port)
	for _, p := range l.of[c] {
		if p.member == nil {
			break
		}
		stranded = append(stranded, p.member)
	}
	return stranded
}

// blameOffers marks those ahead of m as stale.
func (l *lines) blameOffers(m *member) {
	line := l.of[m.client]
	for i := 0; line[i].member != m; i++ {
		line[i].stale = true
	}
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
	l.remove(m.client, m, 0)
	l.held--
}

// remove takes the last of places that look alike, which strands nobody too soon.
func (l *lines) remove(c client, m *member, port uint16) {
	line := l.of[c]
	for i, p := range slices.Backward(line) {
		if p.member == m && p.port == port {
			line = slices.Delete(line, i, i+1)
			break
		}
	}
	if l.of[c] = line; len(line) == 0 {
		delete(l.of, c)
	}
}
