package ibvtest

import (
	"context"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

const (
	suiteDepth   = 16
	suiteEntries = 256
	suiteMemory  = 256 << 10
)

// A side is one program: its connections share a PD, a CQ, an SRQ and memory,
// since a device may have only one of each.
type side struct {
	t       *testing.T
	ctx     context.Context
	wantSRQ bool

	dev       ibv.Device
	attr      ibv.DeviceAttr
	pd        ibv.PD
	cq        ibv.CQ
	srq       ibv.SRQ
	srqEvents eventLog
	regions   []ibv.MR // the first is for buffers
	qps       []ibv.QP
	endpoints []ibv.Endpoint

	used   int
	lastID uint64
	early  []ibv.Completion // polled while waiting for another
}

// An end is one end of a connection.
type end struct {
	*side
	endpoint ibv.Endpoint
	qp       ibv.QP
	events   eventLog
}

func (s *side) open(dev ibv.Device) {
	var err error
	s.dev, s.attr = dev, dev.Attr()
	s.pd, err = dev.AllocPD()
	require.NoError(s.t, err)
	s.cq, err = dev.CreateCQ(ibv.CQConfig{Entries: suiteEntries})
	require.NoError(s.t, err)
	if s.attr.MaxRecvDepth == 0 || s.wantSRQ && s.attr.MaxSRQDepth > 0 {
		s.srqEvents = newEventLog()
		s.srq, err = s.pd.CreateSRQ(ibv.SRQConfig{Depth: 2 * suiteDepth, OnEvent: s.srqEvents.record})
		require.NoError(s.t, err)
	}
	s.region(suiteMemory, ibv.AccessLocalWrite)
}

// close may be called early, for a side that is not dialing.
func (s *side) close() {
	closeEach(s.t, s.qps...)
	closeEach(s.t, s.srq)
	closeEach(s.t, s.regions...)
	closeEach(s.t, s.cq)
	closeEach(s.t, s.pd)
	closeEach(s.t, s.endpoints...)
	*s = side{t: s.t, ctx: s.ctx}
}

func closeEach[T io.Closer](t *testing.T, objects ...T) {
	for _, object := range objects {
		if io.Closer(object) != nil {
			assert.NoError(t, object.Close())
		}
	}
}

func (s *side) region(size int, access ibv.Access) ibv.MR {
	m, err := s.pd.AllocMR(size, access)
	require.NoError(s.t, err)
	s.regions = append(s.regions, m)
	return m
}

func (s *side) qpConfig() ibv.QPConfig {
	cfg := ibv.QPConfig{CQ: s.cq, SRQ: s.srq, SendDepth: suiteDepth, MaxSGE: 2, Inline: 64}
	if s.srq == nil {
		cfg.RecvDepth = suiteDepth
	}
	return cfg
}

// adopt takes over closing an endpoint, and equips it.
func (s *side) adopt(e ibv.Endpoint) *end {
	s.endpoints = append(s.endpoints, e)
	return s.equip(e)
}

func (s *side) equip(e ibv.Endpoint) *end {
	if s.dev == nil {
		s.open(e.Device())
	}
	if s.dev != e.Device() {
		s.t.Fatal("endpoints on one device must return the same Device")
	}
	q, err := e.CreateQP(s.pd, s.qpConfig())
	require.NoError(s.t, err)
	s.qps = append(s.qps, q)
	return &end{side: s, endpoint: e, qp: q, events: newEventLog()}
}

// buffer returns zeroed registered memory that was never used before.
func (s *side) buffer(size int) ibv.SGE {
	m, start := s.regions[0], s.used
	s.used += (size + 7) &^ 7
	return ibv.SGE{Buf: m.Bytes()[start : start+size], Key: m.LocalKey()}
}

func (s *side) holding(data []byte) ibv.SGE {
	sge := s.buffer(len(data))
	copy(sge.Buf, data)
	return sge
}

// newID uses all 64 bits, so that a provider cannot drop any.
func (s *side) newID() uint64 {
	s.lastID++
	return 0xfedc<<48 | s.lastID
}

// poll returns the next completion if there is one.
func (s *side) poll() (ibv.Completion, bool) {
	var into [1]ibv.Completion
	n, err := s.cq.Poll(into[:])
	require.NoError(s.t, err)
	return into[0], n == 1
}

// next sleeps until there is a completion.
func (s *side) next() ibv.Completion {
	var into [1]ibv.Completion
	_, err := ibv.WaitCompletions(s.ctx, s.cq, into[:])
	require.NoError(s.t, err, "no completion came")
	return into[0]
}

func (s *side) wait() {
	defer context.AfterFunc(s.ctx, s.cq.Wake)()
	require.NoError(s.t, s.cq.Wait())
	require.NoError(s.t, s.ctx.Err(), "nothing ended the Wait")
}

// outcome waits for the completion of one request.
func (s *side) outcome(id uint64) ibv.Completion {
	for {
		if i := slices.IndexFunc(s.early, func(c ibv.Completion) bool { return c.ID == id }); i >= 0 {
			c := s.early[i]
			s.early = slices.Delete(s.early, i, i+1)
			return c
		}
		s.early = append(s.early, s.next())
	}
}

func (s *side) expectNothing() {
	s.t.Helper()
	require.Empty(s.t, s.early)
	c, ok := s.poll()
	require.False(s.t, ok, "unexpected completion %+v", c)
}

func (e *end) succeeds(id uint64, op ibv.Op) ibv.Completion {
	e.t.Helper()
	c := e.outcome(id)
	require.NoError(e.t, c.Err())
	require.Equal(e.t, op, c.Op)
	require.Equal(e.t, e.qp.Num(), c.QP)
	return c
}

func (e *end) fails(id uint64, allowed ...ibv.Status) {
	e.t.Helper()
	c := e.outcome(id)
	require.Contains(e.t, allowed, c.Status, "completed with %q", c.Status)
	require.Equal(e.t, e.qp.Num(), c.QP)
}

func (e *end) postRecv(requests []ibv.RecvRequest) (int, error) {
	if e.srq != nil {
		return e.srq.PostRecv(requests)
	}
	return e.qp.PostRecv(requests)
}

func (e *end) posted(want, n int, err error) {
	e.t.Helper()
	require.NoError(e.t, err)
	require.Equal(e.t, want, n)
}

// offer posts one receive.
func (e *end) offer(size int) ibv.RecvRequest {
	r := ibv.RecvRequest{ID: e.newID(), SGE: e.buffer(size)}
	n, err := e.postRecv([]ibv.RecvRequest{r})
	e.posted(1, n, err)
	return r
}

func (e *end) receives(r ibv.RecvRequest, want []byte) {
	e.t.Helper()
	c := e.succeeds(r.ID, ibv.OpRecv)
	require.Equal(e.t, len(want), int(c.Len))
	require.Equal(e.t, want, r.Buf[:c.Len])
}

func (e *end) post(op ibv.Op, flags ibv.SendFlags, list ...ibv.SGE) uint64 {
	id := e.newID()
	n, err := e.qp.PostSend([]ibv.SendRequest{{ID: id, Op: op, Flags: flags, List: list}})
	e.posted(1, n, err)
	return id
}

// send posts a signaled send.
func (e *end) send(data []byte) uint64 { return e.post(ibv.OpSend, ibv.SendSignaled, e.holding(data)) }

// transfer moves one message and checks both completions.
func transfer(from, to *end, data []byte) {
	from.t.Helper()
	r := to.offer(len(data) + 8)
	from.succeeds(from.send(data), ibv.OpSend)
	to.receives(r, data)
}

// burst sends count messages with one post, and waits for the last, which
// alone is signaled. It returns the receives, which hold pattern(32, index).
func burst(from, to *end, count int) []ibv.RecvRequest {
	receives, sends := make([]ibv.RecvRequest, count), make([]ibv.SendRequest, count)
	for i := range count {
		receives[i] = ibv.RecvRequest{ID: to.newID(), SGE: to.buffer(32)}
		sends[i] = ibv.SendRequest{ID: from.newID(), List: []ibv.SGE{from.holding(pattern(32, i))}}
	}
	sends[count-1].Flags = ibv.SendSignaled
	n, err := to.postRecv(receives)
	to.posted(count, n, err)
	n, err = from.qp.PostSend(sends)
	from.posted(count, n, err)
	from.succeeds(sends[count-1].ID, ibv.OpSend)
	return receives
}

// receivesBurst checks the messages of a burst and their order.
func (e *end) receivesBurst(receives []ibv.RecvRequest) {
	for i, r := range receives {
		e.receives(r, pattern(32, i))
		require.Empty(e.t, e.early, "completions out of order")
	}
}
