package negotiate

import (
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
)

func TestOnlyARefusalWithNoReasonBecomesTheKernels(t *testing.T) {
	refusal := new(ibv.RejectError)
	assert.Equal(t, os.NewSyscallError("connect", syscall.ECONNREFUSED), asKernelError(SHM, netip.AddrPort{}, refusal))
	explained := fmt.Errorf("%w (the backlog is full)", refusal)
	assert.Equal(t, explained, asKernelError(SHM, netip.AddrPort{}, explained))
}
