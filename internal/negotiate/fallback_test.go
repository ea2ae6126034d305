package negotiate

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
)

func TestReasonOfADialThatTriedBothTransports(t *testing.T) {
	otherUser := fmt.Errorf("%w (%w)", syscall.ECONNREFUSED, syscall.EACCES)
	iwarp := fmt.Errorf("%w: %w", ibv.ErrNoRoute, ibv.ErrTCPPorts)
	for want, c := range map[string]struct{ shm, rdma error }{
		"denied":     {otherUser, syscall.ECONNREFUSED},
		"refused":    {syscall.ECONNREFUSED, ibv.ErrUnavailable},
		"restricted": {restriction("an option"), iwarp},
		"no_route":   {restriction("an option"), syscall.EADDRNOTAVAIL},
		"failed":     {syscall.EADDRINUSE, ibv.ErrUnavailable},
	} {
		why := Fallback{[]cause{causeOf(SHM, c.shm), causeOf(RDMA, c.rdma)}}
		assert.Equal(t, want, why.Reason().String())
	}
}
