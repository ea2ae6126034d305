package ibvtest

import (
	"math/bits"
	"slices"
)

// With Config.MLX5Rings the sizes are those of rdma-core's providers/mlx5, where
// up(n, m) rounds n up to a multiple of m, and pow2 up to a power of two:
//
//	send entry = up(192 + max(16*SGEs, up(4+inline, 16)), 64), at most 1024
//	MaxInline  = send entry - 196
//	send ring  = pow2(depth * send entry), at most 2 MiB
//	recv ring  = max(pow2(depth) * 16, 64), or 0 with an SRQ
//	QP         = up(send ring + recv ring, page)
//	CQ         = up(pow2(entries+1) * 64, page)
//	SRQ        = up(pow2(2*depth+1) * 32, page); from depth 16384, pow2(depth+1)
//
// Each QP, CQ and SRQ also takes a doorbell record of 64 bytes, from pages that
// the queues of one open device share.
//
// Without it they are about the least that any adapter needs.
const (
	sendBlock    = 64
	sgeSize      = 16
	inlineHeader = 4
	recvSlotSize = 16
	srqSlotSize  = 32
	cqeSize      = 64

	leastSendOverhead = 32
	mlx5SendOverhead  = 192 // room for binding a memory window
	mlx5MaxInline     = 1024 - mlx5SendOverhead - inlineHeader
	mlx5MaxSendRing   = maxQueueDepth * sendBlock
	doorbellSize      = 64
)

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// ringSize is the memory of a ring, which adapters make a power of two.
func ringSize(slots, slotSize int) int {
	if slots == 0 {
		return 0
	}
	return 1 << bits.Len(uint(slots*slotSize-1))
}

// sendSlot returns the size of a send entry, and the inline size that it grants.
func (c *Config) sendSlot(sges, inline int) (size, granted int) {
	inline = min(inline, c.MaxInline)
	body := max(sgeSize*sges, inlineHeader+inline)
	if !c.MLX5Rings {
		return roundUp(leastSendOverhead+body, sendBlock), inline
	}
	size = roundUp(mlx5SendOverhead+body, sendBlock)
	return size, min(size-mlx5SendOverhead-inlineHeader, c.MaxInline)
}

func (c *Config) recvRing(depth int) int {
	if c.MLX5Rings {
		return max(ringSize(max(depth, 1), recvSlotSize), sendBlock)
	}
	return ringSize(depth, recvSlotSize)
}

func (c *Config) cqRing(entries int) int {
	if c.MLX5Rings {
		entries++
	}
	return ringSize(entries, cqeSize)
}

func (c *Config) srqRing(depth int) int {
	switch {
	case !c.MLX5Rings:
	case 2*depth+1 <= maxQueueDepth:
		depth = 2*depth + 1
	default:
		depth++
	}
	return ringSize(depth, srqSlotSize)
}

// A ring is what one queue has pinned.
type ring struct {
	pinned   int64
	doorbell *doorbellPage // nil if the device has none
}

// A doorbellPage is pinned while any of its records is in use.
type doorbellPage struct {
	pinned  int64
	records int
}

func (d *device) pinRing(size int) (ring, error) {
	pinned, err := d.host.pin(size)
	if err != nil || !d.f.cfg.MLX5Rings {
		return ring{pinned: pinned}, err
	}
	pageSize := d.f.cfg.PageSize
	i := slices.IndexFunc(d.doorbells, func(p *doorbellPage) bool { return p.records < pageSize/doorbellSize })
	if i < 0 {
		page, err := d.host.pin(pageSize)
		if err != nil {
			d.host.unpin(pinned)
			return ring{}, err
		}
		i, d.doorbells = len(d.doorbells), append(d.doorbells, &doorbellPage{pinned: page})
	}
	d.doorbells[i].records++
	return ring{pinned, d.doorbells[i]}, nil
}

func (d *device) unpinRing(r ring) {
	d.host.unpin(r.pinned)
	if page := r.doorbell; page != nil {
		if page.records--; page.records == 0 {
			d.host.unpin(page.pinned)
			d.doorbells = without(d.doorbells, page)
		}
	}
}
