package shm

import (
	"errors"
	"fmt"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

var _ ibv.RegisteringPD = (*pd)(nil)

// RegisterMR takes memory to send from. The peer writes a message itself, and
// reaches only the arena.
func (p *pd) RegisterMR(memory []byte, access ibv.Access) (ibv.MR, error) {
	switch {
	case len(memory) == 0:
		return nil, invalid("a memory region cannot have 0 bytes")
	case access&ibv.AccessLocalWrite != 0:
		return nil, fmt.Errorf("shm: only memory from AllocMR can receive: %w", errors.ErrUnsupported)
	case access&(ibv.AccessRemoteWrite|ibv.AccessRemoteAtomic) != 0:
		return nil, invalid("remote writes need AccessLocalWrite")
	}
	r := &mr{pd: p, bytes: memory, borrowed: true}
	p.link.memory.register(r)
	p.children.Add(1)
	census.Opened(census.MR)
	return r, nil
}
