package anchor

import "time"

const (
	firstBackoff = 250 * time.Millisecond
	// maxBackoff, with a dial and its jitter, brings a connection back within 10 s.
	maxBackoff = 4 * time.Second
	// forgiveAfter is how long something must work for its failures to be forgotten.
	forgiveAfter = 30 * time.Second
)

// A Backoff shuns something for longer each time that it fails. The zero value works.
type Backoff struct {
	failures int
	until    time.Time
}

// Fail counts a failure, and returns when to try again. Those that come together count once.
func (b *Backoff) Fail(now time.Time) time.Time {
	if now.Before(b.until) {
		return b.until
	}
	if now.Sub(b.until) > forgiveAfter {
		b.failures = 0
	}
	b.until = now.Add(min(firstBackoff<<min(b.failures, 8), maxBackoff))
	b.failures++
	return b.until
}

// Until returns when to try again.
func (b *Backoff) Until() time.Time { return b.until }
