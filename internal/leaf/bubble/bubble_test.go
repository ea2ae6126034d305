package bubble_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

func TestInside(t *testing.T) {
	assert.False(t, bubble.Inside())
	synctest.Test(t, func(t *testing.T) {
		assert.True(t, bubble.Inside())
		time.Sleep(time.Hour)
		assert.True(t, bubble.Inside())
	})
}
