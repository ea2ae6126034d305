package credits

// Set puts the counter in a state that Load returned.
func (c *Counter) Set(send, owed int) { c.word = pack(send, owed) }

// ShareAt returns a share in a state that State returned.
func ShareAt(c *Counter, next, told, awaited uint8) Share {
	c.give(int(told))
	return Share{uint16(next), uint16(told), uint16(awaited)}
}

func (s *Share) State() (next, told, awaited uint8) {
	return uint8(s.next), uint8(s.told), uint8(s.awaited)
}

// SendWindowAt returns a window in the middle of a stream.
func SendWindowAt(sent, limit uint64) SendWindow { return SendWindow{sent, limit} }

// RecvWindowAt returns a window in the middle of a stream.
func RecvWindowAt(consumed, received, advertised uint64) RecvWindow {
	return RecvWindow{consumed: consumed, received: received, advertised: advertised}
}
