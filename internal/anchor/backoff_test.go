package anchor

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	var b Backoff
	assert.Zero(t, b.Until())
	now, want := time.Now(), firstBackoff
	for range 100 {
		until := b.Fail(now)
		assert.Equal(t, want, until.Sub(now))
		assert.Equal(t, until, b.Until())
		now, want = until, min(2*want, maxBackoff)
	}
}

func TestBackoffCountsFailuresThatComeTogetherOnce(t *testing.T) {
	var b Backoff
	now := time.Now()
	until := b.Fail(now)
	assert.Equal(t, until, b.Fail(until.Add(-1)))
	assert.Equal(t, 2*firstBackoff, b.Fail(until).Sub(until))
}

func TestBackoffForgivesWhatHasWorkedForLong(t *testing.T) {
	var b Backoff
	now := b.Fail(time.Now()).Add(forgiveAfter)
	assert.Equal(t, 2*firstBackoff, b.Fail(now).Sub(now))
	now = b.Until().Add(forgiveAfter + 1)
	assert.Equal(t, firstBackoff, b.Fail(now).Sub(now))
}
