package negotiate

import (
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/beacon"
)

func TestEveryReasonFitsInAMark(t *testing.T) {
	conn, err := net.DialTCP("tcp", nil, listenPlain(t).Addr().(*net.TCPAddr))
	require.NoError(t, err)
	defer conn.Close()
	for reason := range reasonCount {
		why := &Fallback{[]cause{{transport: SHM, reason: reason, err: errors.New("some words")}}}
		markFallback(conn, why)
		var stat unix.Stat_t
		control(conn, func(fd int) { require.NoError(t, unix.Fstat(fd, &stat)) })
		mark, _ := beacon.MarkOf(&stat)
		assert.Equal(t, reason.String(), mark.Reason)
	}
}

// BenchmarkMark measures all that rnet conns adds to one end of a connection.
func BenchmarkMark(b *testing.B) {
	ln, err := net.Listen("tcp", anyLoopbackPort)
	require.NoError(b, err)
	defer ln.Close()
	conn, err := Dial(b.Context(), "tcp", ln.Addr().String(), DialConfig{})
	require.NoError(b, err)
	defer conn.Close()
	tcp, why := conn.(*net.TCPConn), FallbackOf(conn)
	b.Run("fallback", func(b *testing.B) {
		for b.Loop() {
			markFallback(tcp, why)
		}
	})
	b.Run("anchor", func(b *testing.B) {
		for b.Loop() {
			control(tcp, func(fd int) { markDescribed(uintptr(fd)) })
		}
	})
}
