package anchor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv/ibvtest"
)

func TestUndeliveredBytesAreCountedUntilThePeerHasThem(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		time.Sleep(time.Second)
		assert.Zero(t, p.conn(0).Stats().Undelivered)

		r.hosts[1].Pause()
		data := make([]byte, 5000)
		r.write(p.ends[0], data[:3000])
		r.write(p.ends[0], data[3000:])
		assert.Equal(t, len(data), p.conn(0).Stats().Undelivered)

		r.hosts[1].Resume()
		r.expect(p.ends[1], data)
		time.Sleep(time.Second)
		assert.Zero(t, p.conn(0).Stats().Undelivered)
	})
}
