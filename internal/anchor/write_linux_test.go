package anchor_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/anchor"
)

// A slowSocket takes bytes at once, and returns only after a time.
type slowSocket struct {
	anchor.Socket
	until *time.Time
}

func (s slowSocket) Write(p []byte) (int, error) {
	defer func() { time.Sleep(time.Until(*s.until)) }()
	return s.Socket.Write(p)
}

func TestADeadlineDoesNotFailAWriteThatTheAnchorHasTaken(t *testing.T) {
	r := newSHMRig(t)
	sockets, _ := r.sockets()
	defer sockets[1].Close()
	var deadline time.Time
	h := r.newEnd(slowSocket{sockets[0], &deadline}, nil)
	defer h.Close()
	for wait := 10 * time.Millisecond; ; wait *= 2 {
		deadline = time.Now().Add(wait)
		require.NoError(t, h.SetWriteDeadline(deadline))
		n, err := h.Write([]byte("hello"))
		if n > 0 {
			assert.NoError(t, err)
			break
		}
		require.ErrorIs(t, err, os.ErrDeadlineExceeded) // it had passed before the call
	}
	_, err := h.Write([]byte("hello"))
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
}
