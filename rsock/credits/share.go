package credits

// MinShare is the least share that an end may give.
const MinShare = 2

// A Share is how many of its credits the peer may use for data. It lets an end
// whose receives serve many connections move them to those that are busy, while
// each message still earns exactly one credit back. It is not safe for
// concurrent use.
//
// Every message states the share. Receives must be posted for a higher one
// before [Share.Set], and for the old one until [Share.Returned] says otherwise.
type Share struct {
	next, told uint16
	// awaited is how many more credits must come back to show that the peer has
	// seen the last cut.
	awaited uint16
}

// Init sets the share that the handshake has stated.
func (s *Share) Init(c *Counter, n int) {
	*s = Share{next: uint16(n), told: uint16(n)}
	c.give(n)
}

// Set changes the share, from MinShare to the credits offered, with the next message.
func (s *Share) Set(n int) { s.next = uint16(n) }

// Next is the share that the next message states.
func (s *Share) Next() int { return int(s.next) }

// CutDue reports whether a lower share is worth a message of its own, which the
// peer must be asked to answer. Only one such is under way at a time.
func (s *Share) CutDue() bool { return s.next < s.told && s.awaited == 0 }

// Sent follows each [Counter.Spend]. If the message has lowered the share, it
// must have asked for an answer.
func (s *Share) Sent(c *Counter) {
	if s.next != s.told {
		s.tell(c)
	}
}

func (s *Share) tell(c *Counter) {
	if s.next < s.told {
		s.awaited = uint16(c.Unanswered())
	}
	s.told = s.next
	c.give(int(s.told))
}

// Lowers reports whether the next message lowers the share.
func (s *Share) Lowers() bool { return s.next < s.told }

// Returned takes the credits in a peer's message. Once they show that it has
// seen the last cut, most is the share that all its later data keeps to.
func (s *Share) Returned(credits int) (most int, settled bool) {
	if s.awaited == 0 {
		return 0, false
	}
	s.awaited -= min(uint16(credits), s.awaited)
	return int(max(s.next, s.told)), s.awaited == 0
}

// give has credits returned before a peer with a share of n has to wait. Small
// shares wait for three, so that a trickle does not cost an update for every two.
func (c *Counter) give(n int) { c.returnAt.Store(uint32(min(max(n/2, min(n, 3)), c.ours/2))) }

// KeepTo takes the [Share] in a peer's message, which [Counter.Spare] then
// observes. Zero, or more than the peer offered, is no limit. It reports whether
// the share is lower than the last.
func (c *Counter) KeepTo(share int) (lower bool) {
	withheld := 0
	if share > 0 {
		withheld = max(c.peers-share, 0)
	}
	before := int(c.withheld.Load())
	if withheld != before {
		c.withheld.Store(uint32(withheld))
	}
	return withheld > before
}

// Unanswered is how many messages have been sent whose credits are not back.
func (c *Counter) Unanswered() int {
	send, _ := c.Load()
	return c.peers - send
}

// Unreserved is [Counter.Spare] without regard to the share.
func (c *Counter) Unreserved() int {
	send, _ := c.Load()
	return max(send-reserved, 0)
}

// LastOfShare reports whether one more message would use up the share, where a
// higher one would allow more.
func (c *Counter) LastOfShare() bool {
	send, _ := c.Load()
	withheld := int(c.withheld.Load())
	return withheld > reserved && send <= withheld+1
}
