package negotiate

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// refusalRest is how long one refusal of a link answers for all connections to its door.
const refusalRest = 200 * time.Millisecond

// dialLink opens a stream to the door on shm, unless another connection has just found no room there.
func (r *route) dialLink(ctx context.Context, busy bool) (*stream.Stream, error) {
	key := linkRequest{netip.AddrPortFrom(r.first.remote, r.door), busy}
	if err := r.host.refusals.recall(key); err != nil {
		return nil, err
	}
	s, err := r.dialWith(ctx, r.first, stack.DialConfig{Tag: r.ticket(false), Optional: r.host.optional(busy)})
	if lacksRoom(err) {
		r.host.refusals.record(key, err)
	}
	return s, err
}

type linkRequest struct {
	door netip.AddrPort
	busy bool
}

type refusal struct {
	why   error
	until time.Time
}

// refusals keeps a process with many connections from asking a full server once for each.
type refusals struct {
	mu     sync.Mutex
	recent map[linkRequest]refusal
}

func (r *refusals) recall(key linkRequest) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last := r.recent[key]; time.Now().Before(last.until) {
		return last.why
	}
	return nil
}

func (r *refusals) record(key linkRequest, why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(r.recent, func(_ linkRequest, old refusal) bool { return now.After(old.until) })
	r.recent = withRoom(r.recent)
	r.recent[key] = refusal{why, now.Add(refusalRest)}
}
