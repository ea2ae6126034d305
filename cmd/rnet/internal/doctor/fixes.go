package doctor

import (
	"errors"
	"syscall"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
)

const (
	mtuFix    = "ip link show  # for a loss: give both hosts one MTU, and every switch between them at least that"
	driverFix = "sudo dmesg | tail  # for changed bytes: update the adapter's driver, its firmware and rdma-core"
)

// lacksLockedMemory tells RLIMIT_MEMLOCK from the other limits, which match the
// same errnos.
func lacksLockedMemory(err error) bool {
	if limit, named := errors.AsType[*ibv.LimitError](err); named {
		return limit.LockedMemory
	}
	return errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM)
}

// fixOr returns the fix for the cause that err gives, or else the usual one.
func fixOr(err error, usual ...string) []string {
	switch limit, isLimit := errors.AsType[*ibv.LimitError](err); {
	case lacksLockedMemory(err):
		return memlockFix
	case isLimit:
		return []string{"# " + limit.Remedy}
	case deniesUser(err):
		return []string{"export RNET_SHM_USERS=USER  # at each end, the other's user; or run both as one"}
	case errors.As(err, new(*rnet.VersionError)):
		return []string{"# upgrade the end with the lower protocol version; until then the two connect only on network tcp, over kernel TCP"}
	case errors.Is(err, ibv.ErrTCPPorts):
		return []string{"rnet doctor rdma://SERVER:PORT  # iWARP needs network rdma at both ends"}
	case errors.Is(err, rnet.ErrListenerOnTCP):
		return []string{"rnet doctor SERVER:PORT  # with no shm:// or rdma://"}
	case errors.Is(err, rnet.ErrListenerNotOnTCP):
		return []string{"rnet doctor shm://SERVER:PORT  # or rdma://, as the server listens"}
	case errors.Is(err, rnet.ErrNotAdmitted):
		return []string{"# add this host to the server's -allow or ListenConfig.Admit"}
	case errors.Is(err, rnet.ErrListenerExhausted):
		return []string{"# at the listener, raise ulimit -l or the driver's max_qp, or close connections"}
	case errors.Is(err, rnet.ErrBacklogFull):
		return []string{"# the server must call Accept sooner, or raise ListenConfig.Backlog"}
	}
	return usual
}
