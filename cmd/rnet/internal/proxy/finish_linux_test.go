package proxy

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

type lingerRecorder struct {
	rnet.Conn
	linger int
}

func (r *lingerRecorder) NetConn() net.Conn { return r.Conn }

func (r *lingerRecorder) SetLinger(sec int) error {
	r.linger = sec
	return r.Conn.SetLinger(sec)
}

// An orphan would end with the process.
func TestAPathsCloseLingersOnlyDuringADrain(t *testing.T) {
	ln, err := rnet.Listen("shm", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	for _, draining := range []bool{false, true} {
		conn, err := rnet.Dial("shm", ln.Addr().String())
		require.NoError(t, err)
		var p Proxy
		p.draining.Store(draining)
		recorder := &lingerRecorder{Conn: conn.(rnet.Conn)}
		require.NoError(t, p.finish(endpoint.NewStream(recorder)))
		assert.Equal(t, draining, recorder.linger > 0)
	}
}
