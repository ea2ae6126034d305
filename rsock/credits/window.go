package credits

// MaxWindow bounds how far ahead of the bytes sent a limit may lie.
const MaxWindow = 1 << 30

// Offsets count bytes from the start of the stream, modulo 2^64, and are only
// ever compared by their difference. In stream order:
//
//	consumed <= received <= sent <= limit <= advertised
//
// From a Retract until it is settled, the last may be an earlier, higher one.

// A SendWindow is the room that the peer has promised. The zero value has none.
type SendWindow struct {
	sent, limit uint64
}

// Room is how many more bytes may be sent.
func (w *SendWindow) Room() int { return int(w.limit - w.sent) }

// Spend takes n bytes, at most Room.
func (w *SendWindow) Spend(n int) { w.sent += uint64(n) }

// Extend takes the limit from a peer's message. A stale limit changes nothing.
func (w *SendWindow) Extend(limit uint64) error {
	if int64(limit-w.limit) <= 0 {
		return nil
	}
	if room := limit - w.sent; room > MaxWindow {
		return &limitError{"window offered", room, MaxWindow}
	}
	w.limit = limit
	return nil
}

// Retract gives up the room past limit.
func (w *SendWindow) Retract(limit uint64) {
	w.limit -= uint64(min(max(int64(w.limit-limit), 0), int64(w.Room())))
}

// A RecvWindow is the room promised to the peer. The caller passes the size
// that it wants at each step, since a smaller one takes no promise back.
type RecvWindow struct {
	consumed, received, advertised uint64
	// retracted is the room past advertised that the peer may still count on.
	retracted int
}

// Unread is how many bytes have arrived and wait for the application.
func (w *RecvWindow) Unread() int { return int(w.received - w.consumed) }

// Offsets returns how many bytes have arrived, and how many the application has taken.
func (w *RecvWindow) Offsets() (arrived, consumed uint64) { return w.received, w.consumed }

// Promised is how many more bytes the peer may send.
func (w *RecvWindow) Promised() int { return int(w.advertised - w.received) }

// Expected is Promised, and the room that the peer may not know to be retracted.
func (w *RecvWindow) Expected() int { return w.Promised() + w.retracted }

// Arrived accounts for n bytes from the peer.
func (w *RecvWindow) Arrived(n int) error {
	if n > w.Expected() {
		return &limitError{"bytes sent into the window", uint64(n), uint64(w.Expected())}
	}
	w.promise(n - w.Promised())
	w.received += uint64(n)
	return nil
}

func (w *RecvWindow) promise(more int) {
	if more > 0 {
		w.advertised += uint64(more)
		w.retracted = max(w.retracted-more, 0)
	}
}

// Retract lowers the promise to room bytes, and reports whether it was higher.
// The peer must then be told, and its answer passed to Settle, before the next.
func (w *RecvWindow) Retract(room int) bool {
	less := w.Promised() - room
	if less <= 0 {
		return false
	}
	w.advertised -= uint64(less)
	w.retracted += less
	return true
}

// Settle holds the peer to the lower limit from now on.
func (w *RecvWindow) Settle() { w.retracted = 0 }

// Consumed accounts for n bytes, at most Unread, that the application took.
func (w *RecvWindow) Consumed(n int) { w.consumed += uint64(n) }

// gain is how far the limit can move. It is negative after size has shrunk.
func (w *RecvWindow) gain(size int) int { return size - int(w.advertised-w.consumed) }

// UpdateDue reports whether the limit is worth a message of its own: it can
// move by half of size, or by a quarter when the peer has reached it. Smaller
// steps would cost a slow reader one message for every Read.
func (w *RecvWindow) UpdateDue(size int) bool {
	gain := w.gain(size)
	return gain > 0 && (gain >= size-size/2 || w.Promised() == 0 && gain >= size/4)
}

// Limit is what Advertise would return, and promises nothing.
func (w *RecvWindow) Limit(size int) uint64 { return w.advertised + uint64(max(w.gain(size), 0)) }

// Advertise moves the limit as far as size allows and returns it, for the
// header of a message that must then be sent.
func (w *RecvWindow) Advertise(size int) uint64 {
	w.promise(w.gain(size))
	return w.advertised
}
