//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

type sharedReceiveQueue struct {
	object
	queue workQueue
	depth int
}

func (pd *protectionDomain) CreateSRQ(cfg ibv.SRQConfig) (ibv.SRQ, error) {
	d := pd.device
	if d.attr.MaxSRQDepth == 0 {
		return nil, fmt.Errorf("%s has no shared receive queues: %w", d.attr.Name, errors.ErrUnsupported)
	}
	if err := errors.Join(d.err(), check.Range("SRQ depth", cfg.Depth, 1, d.attr.MaxSRQDepth)); err != nil {
		return nil, err
	}
	attr := abi.SRQInitAttr{Attr: abi.SRQAttr{MaxWR: uint32(cfg.Depth), MaxSGE: 1}}
	handle, err := lib.createSRQ.create(pd.handle, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return nil, explainPinning(err)
	}
	q := &sharedReceiveQueue{
		queue: workQueue{name: "ibv_post_srq_recv", post: ccall.Direct(d.context.PostSRQRecv, handle, 0, 0), home: newScratchHome()},
		depth: cfg.Depth,
	}
	q.adopt(d, handle, census.SRQ, func(event int32) {
		switch event {
		case abi.IBV_EVENT_SRQ_LIMIT_REACHED:
			emit(cfg.OnEvent, ibv.Event{Type: ibv.EventSRQLimit})
		case abi.IBV_EVENT_SRQ_ERR:
			emit(cfg.OnEvent, ibv.Event{Type: ibv.EventSRQError})
		}
	})
	return q, nil
}

func (q *sharedReceiveQueue) PostRecv(requests []ibv.RecvRequest) (int, error) {
	return q.queue.postRecv(requests)
}

// ArmLimit passes on EOPNOTSUPP and ENOSYS, which match errors.ErrUnsupported.
func (q *sharedReceiveQueue) ArmLimit(limit int) error {
	if err := check.Range("SRQ limit", limit, 0, q.depth); err != nil {
		return err
	}
	attr := abi.SRQAttr{Limit: uint32(limit)}
	return lib.modifySRQ.run(q.handle, uintptr(unsafe.Pointer(&attr)), abi.IBV_SRQ_LIMIT)
}

func (q *sharedReceiveQueue) Close() error { return q.destroy(&lib.destroySRQ, nil) }
