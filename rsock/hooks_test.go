package rsock_test

import (
	"context"
	"net/netip"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock"
)

// hooks let a test act in the middle of what a dialing stack asks of its
// provider, and so fix an order that the fabric leaves to chance. The functions
// may be nil.
type hooks struct {
	ibv.Provider
	// connect stands in for Endpoint.Connect.
	connect func(context.Context) error
	// disconnect runs first in Endpoint.Disconnect, and allocMR in PD.AllocMR,
	// which it can fail.
	disconnect func()
	allocMR    func() error
	// query runs first in QP.Query.
	query func()

	// The latest QP, and who hears its events.
	qp        ibv.QP
	onQPEvent func(ibv.Event)
}

// hookClient gives the client a stack whose dials pass through h.
func (w *world) hookClient(h *hooks) {
	h.Provider = w.client.Host
	require.NoError(w.t, w.client.stack.Close())
	var err error
	w.client.stack, err = rsock.NewStack(h, w.stack)
	require.NoError(w.t, err)
}

func (h *hooks) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	e, err := h.Provider.Resolve(ctx, dst, opts)
	return hookedEndpoint{e, h}, err
}

type hookedEndpoint struct {
	ibv.Endpoint
	h *hooks
}

func (e hookedEndpoint) Device() ibv.Device { return hookedDevice{e.Endpoint.Device(), e.h} }

func (e hookedEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd.(hookedPD).PD, cfg)
	e.h.qp, e.h.onQPEvent = qp, cfg.OnEvent
	if err != nil {
		return nil, err
	}
	return hookedQP{qp, e.h}, nil
}

type hookedQP struct {
	ibv.QP
	h *hooks
}

func (q hookedQP) Query() (ibv.QPAttr, error) {
	if q.h.query != nil {
		q.h.query()
	}
	return q.QP.(ibv.QueryableQP).Query()
}

func (e hookedEndpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	if e.h.connect != nil {
		return nil, e.h.connect(ctx)
	}
	return e.Endpoint.Connect(ctx, params)
}

func (e hookedEndpoint) Disconnect() error {
	if e.h.disconnect != nil {
		e.h.disconnect()
	}
	return e.Endpoint.Disconnect()
}

type hookedDevice struct {
	ibv.Device
	h *hooks
}

func (d hookedDevice) AllocPD() (ibv.PD, error) {
	pd, err := d.Device.AllocPD()
	return hookedPD{pd, d.h}, err
}

type hookedPD struct {
	ibv.PD
	h *hooks
}

func (pd hookedPD) AllocMR(size int, access ibv.Access) (ibv.MR, error) {
	if pd.h.allocMR != nil {
		if err := pd.h.allocMR(); err != nil {
			return nil, err
		}
	}
	return pd.PD.AllocMR(size, access)
}
