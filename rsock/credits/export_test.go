package credits

// Set puts the counter in a state that Load returned.
func (c *Counter) Set(send, owed int) { c.word.Store(pack(send, owed)) }

// SendWindowAt returns a window in the middle of a stream.
func SendWindowAt(sent, limit uint64) SendWindow { return SendWindow{sent, limit} }

// RecvWindowAt returns a window in the middle of a stream.
func RecvWindowAt(consumed, received, advertised uint64) RecvWindow {
	return RecvWindow{consumed: consumed, received: received, advertised: advertised}
}
