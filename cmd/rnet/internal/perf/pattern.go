package perf

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
)

// period is prime, so that no lost, repeated or swapped segment lines up with it.
const period = 1048573

// patternBytes holds enough periods for any message to be one slice of it.
var patternBytes = sync.OnceValue(func() []byte {
	one := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(one)
	return bytes.Repeat(one, MaxSize/period+2)
})

// A Pattern is an endless stream that both ends know.
type Pattern struct {
	start uint32
	done  int64
}

// Next returns the next n bytes, at most MaxSize. They must not be changed.
func (p *Pattern) Next(n int) []byte {
	at := (int64(p.start) + p.done) % period
	p.done += int64(n)
	return patternBytes()[at:][:n]
}

// Verify fails unless got is the next bytes.
func (p *Pattern) Verify(got []byte) error {
	offset := p.done
	want := p.Next(len(got))
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	return fmt.Errorf("data check failed: byte %d is %#02x, not %#02x", offset+int64(i), got[i], want[i])
}

// messages returns what a sender writes. Unchecked, that is one slice over and
// over, which stays in the cache.
func (r Request) messages() func() []byte {
	p := Pattern{start: r.Start}
	if r.Check {
		return func() []byte { return p.Next(int(r.Size)) }
	}
	only := p.Next(int(r.Size))
	return func() []byte { return only }
}

// verifier returns the receiver's counterpart of messages.
func (r Request) verifier() func([]byte) error {
	if r.Check {
		return (&Pattern{start: r.Start}).Verify
	}
	return func([]byte) error { return nil }
}
