package stream_test

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock"
)

// A tap stands between a dialing stack and its provider. It lets a test act in the
// middle of a call, and so fix an order that the fabric leaves to chance. It can
// also keep completions back, and show them later. The functions may be nil.
type tap struct {
	ibv.Provider
	// These run first in the calls that they are named for, and qpClosed last in QP.Close.
	poll, postSend, query, disconnect, qpClosed func()
	// allocMR can fail PD.AllocMR, and connect Endpoint.Connect.
	allocMR func() error
	connect func(context.Context, ibv.ConnParams) error
	// attr edits what the device says of itself.
	attr func(*ibv.DeviceAttr)
	// direct makes the next QPs take direct sends, which never arrive.
	direct bool

	// The latest QP, and who hears its events.
	qp        ibv.QP
	onQPEvent func(ibv.Event)

	mu sync.Mutex
	// cq is the stack's latest, and with oneCQ its only one.
	cq      ibv.CQ
	holding bool
	// waitErr is what CQ.Wait returns when it next ends.
	waitErr error
	// Poll moves what it finds to held while holding, and returns shown first.
	held, shown []ibv.Completion
}

func run(hook func()) {
	if hook != nil {
		hook()
	}
}

// tapClient gives the client a stack whose dials pass through tp.
func (w *world) tapClient(tp *tap) *tap {
	tp.Provider = w.client.Host
	require.NoError(w.t, w.client.stack.Close())
	var err error
	w.client.stack, err = rsock.NewStack(tp, w.stack)
	require.NoError(w.t, err)
	return tp
}

func (tp *tap) hold() {
	tp.mu.Lock()
	defer tp.mu.Unlock()
	tp.holding = true
}

// take ends a hold, and returns what the stack has not seen.
func (tp *tap) take() (held []ibv.Completion) {
	tp.mu.Lock()
	defer tp.mu.Unlock()
	held, tp.held, tp.holding = tp.held, nil, false
	return held
}

// show puts completions in the CQ, without a notification.
func (tp *tap) show(completions ...ibv.Completion) {
	tp.mu.Lock()
	defer tp.mu.Unlock()
	tp.shown = append(tp.shown, completions...)
}

// deliver is show, and then has the stack act on them.
func (tp *tap) deliver(completions ...ibv.Completion) {
	tp.show(completions...)
	tp.cq.Wake()
	idle(0)
}

func (tp *tap) unpolled() []ibv.Completion {
	tp.mu.Lock()
	defer tp.mu.Unlock()
	return slices.Clone(tp.shown)
}

func (tp *tap) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	e, err := tp.Provider.Resolve(ctx, dst, opts)
	return tappedEndpoint{e, tp}, err
}

type tappedEndpoint struct {
	ibv.Endpoint
	tap *tap
}

func (e tappedEndpoint) Device() ibv.Device { return tappedDevice{e.Endpoint.Device(), e.tap} }

func (e tappedEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	cfg.CQ = cfg.CQ.(tappedCQ).CQ
	qp, err := e.Endpoint.CreateQP(pd.(tappedPD).PD, cfg)
	e.tap.qp, e.tap.onQPEvent = qp, cfg.OnEvent
	if err != nil {
		return nil, err
	}
	if e.tap.direct {
		return directQP{tappedQP{qp, e.tap}}, nil
	}
	return tappedQP{qp, e.tap}, nil
}

type directQP struct{ tappedQP }

func (directQP) TrySend(_, _ []byte) ibv.Delivery { return ibv.Published }
func (directQP) Claim(int) ibv.Claim              { return nil }
func (directQP) SameUser() bool                   { return true }

func (e tappedEndpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	if e.tap.connect != nil {
		if err := e.tap.connect(ctx, params); err != nil {
			return nil, err
		}
	}
	return e.Endpoint.Connect(ctx, params)
}

func (e tappedEndpoint) Disconnect() error {
	run(e.tap.disconnect)
	return e.Endpoint.Disconnect()
}

type tappedQP struct {
	ibv.QP
	tap *tap
}

func (q tappedQP) PostSend(requests []ibv.SendRequest) (int, error) {
	run(q.tap.postSend)
	return q.QP.PostSend(requests)
}

func (q tappedQP) Query() (ibv.QPAttr, error) {
	run(q.tap.query)
	return q.QP.(ibv.QueryableQP).Query()
}

func (q tappedQP) Close() error {
	defer run(q.tap.qpClosed)
	return q.QP.Close()
}

type tappedDevice struct {
	ibv.Device
	tap *tap
}

func (d tappedDevice) Attr() ibv.DeviceAttr {
	attr := d.Device.Attr()
	if d.tap.attr != nil {
		d.tap.attr(&attr)
	}
	return attr
}

func (d tappedDevice) AllocPD() (ibv.PD, error) {
	pd, err := d.Device.AllocPD()
	return tappedPD{pd, d.tap}, err
}

type tappedPD struct {
	ibv.PD
	tap *tap
}

func (pd tappedPD) AllocMR(size int, access ibv.Access) (ibv.MR, error) {
	if pd.tap.allocMR != nil {
		if err := pd.tap.allocMR(); err != nil {
			return nil, err
		}
	}
	return pd.PD.AllocMR(size, access)
}

func (d tappedDevice) CreateCQ(cfg ibv.CQConfig) (ibv.CQ, error) {
	cq, err := d.Device.CreateCQ(cfg)
	if err != nil {
		return nil, err
	}
	d.tap.cq = cq
	return tappedCQ{cq, d.tap}, nil
}

type tappedCQ struct {
	ibv.CQ
	tap *tap
}

func (cq tappedCQ) Poll(into []ibv.Completion) (int, error) {
	tp := cq.tap
	run(tp.poll)
	tp.mu.Lock()
	defer tp.mu.Unlock()
	shown := copy(into, tp.shown)
	tp.shown = tp.shown[shown:]
	for {
		n, err := cq.CQ.Poll(into[shown:])
		if !tp.holding || n == 0 {
			return shown + n, err
		}
		tp.held = append(tp.held, into[shown:][:n]...)
	}
}

func (cq tappedCQ) Wait() error {
	err := cq.CQ.Wait()
	cq.tap.mu.Lock()
	defer cq.tap.mu.Unlock()
	return cmp.Or(err, cq.tap.waitErr)
}

func (tp *tap) failWait(err error) {
	tp.mu.Lock()
	defer tp.mu.Unlock()
	tp.waitErr = err
	tp.cq.Wake()
}
