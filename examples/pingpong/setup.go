package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// The timers of the stock programs.
const (
	ackTimeout = 4096 * time.Nanosecond << 14
	rnrDelay   = 640 * time.Microsecond
)

// A player is one end of the ping-pong.
type player struct {
	options
	dev ibv.Device
	cq  ibv.CQ
	// srq is nil on a device without one, where each QP has its share of the receives.
	srq ibv.SRQ
	// emulated says that the device needs the CPU that polls it.
	emulated bool
	// owned is in the order of creation.
	owned []io.Closer

	lanes []*lane
	byQP  map[uint32]*lane
	local []address

	// receives all name one buffer, since nobody looks at the messages.
	receives []ibv.RecvRequest
	// consumed counts the receives that have completed since the last refill.
	consumed     int
	limitReached atomic.Bool
	limitEvents  int
}

// A lane is a QP, with one message on its way at a time.
type lane struct {
	qp   ibv.ManualQP
	send []ibv.SendRequest
	// awaited holds the IDs that must complete before the next send.
	awaited uint64
}

func (p *player) open(provider ibv.DeviceOpener) (err error) {
	if p.dev, err = provider.OpenDevice(p.device); err != nil {
		return err
	}
	p.emulated = p.dev.Attr().Emulated
	portAddr, err := p.portAddress()
	if err != nil {
		return err
	}
	pd, err := p.dev.AllocPD()
	if err != nil {
		return err
	}
	p.owned = append(p.owned, pd)
	manual, ok := pd.(ibv.ManualPD)
	if !ok {
		return errors.New("the device cannot connect QPs without its connection manager")
	}
	mr, err := pd.AllocMR(2*p.size, ibv.AccessLocalWrite)
	if err != nil {
		return fmt.Errorf("register two messages of -s %d: %w", p.size, err)
	}
	p.owned = append(p.owned, mr)
	outgoing := ibv.SGE{Buf: mr.Bytes()[:p.size], Key: mr.LocalKey()}
	incoming := ibv.SGE{Buf: mr.Bytes()[p.size:][:p.size], Key: mr.LocalKey()}

	if p.cq, err = p.dev.CreateCQ(ibv.CQConfig{Entries: p.depth + p.qps}); err != nil {
		return fmt.Errorf("create a CQ for -r %d: %w", p.depth, err)
	}
	p.owned = append(p.owned, p.cq)
	if p.dev.Attr().MaxSRQDepth > 0 {
		if p.srq, err = pd.CreateSRQ(ibv.SRQConfig{Depth: p.depth, OnEvent: p.onSRQEvent}); err != nil {
			return fmt.Errorf("create an SRQ for -r %d: %w", p.depth, err)
		}
		p.owned = append(p.owned, p.srq)
	}

	p.receives = slices.Repeat([]ibv.RecvRequest{{ID: receiveID, SGE: incoming}}, p.depth)
	p.byQP = map[uint32]*lane{}
	for range p.qps {
		if err := p.addLane(manual, outgoing, portAddr); err != nil {
			return fmt.Errorf("create QP %d of %d: %w", len(p.lanes)+1, p.qps, err)
		}
	}
	if p.srq == nil {
		return nil
	}
	p.consumed = p.depth
	if err := p.refill(); err != nil {
		return err
	}
	return p.armLimit()
}

// portAddress returns the part of an address that all QPs share.
func (p *player) portAddress() (address, error) {
	port, err := p.dev.QueryPort(p.port)
	switch {
	case err != nil:
		return address{}, fmt.Errorf("-i %d: %w", p.port, err)
	case !port.Active:
		return address{}, fmt.Errorf("port %d of %s is down", p.port, p.dev.Attr().Name)
	case p.gidIndex < 0 && port.LID == 0:
		return address{}, errors.New("the port has no LID, as on RoCE: give -g an index that ibv_devinfo -v lists")
	case p.gidIndex < 0:
		return address{lid: port.LID}, nil
	}
	tables, ok := p.dev.(ibv.PortTables)
	if !ok {
		return address{}, errors.New("-g: the device has no GIDs")
	}
	gid, err := tables.QueryGID(p.port, p.gidIndex)
	if err == nil && gid == (ibv.GID{}) {
		err = errors.New("the entry is unused")
	}
	if err != nil {
		return address{}, fmt.Errorf("-g %d: %w", p.gidIndex, err)
	}
	return address{lid: port.LID, gid: gid}, nil
}

func (p *player) addLane(pd ibv.ManualPD, message ibv.SGE, a address) error {
	share := p.depth / p.qps
	qp, err := pd.CreateQP(ibv.QPConfig{CQ: p.cq, SRQ: p.srq, SendDepth: 1, RecvDepth: share})
	if err != nil {
		return err
	}
	p.owned = append(p.owned, qp)
	if err := qp.Init(ibv.InitAttr{Port: p.port}); err != nil {
		return err
	}
	if p.srq == nil {
		if _, err := qp.PostRecv(p.receives[:share]); err != nil {
			return err
		}
	}
	flags := ibv.SendSignaled
	if p.size <= qp.MaxInline() {
		flags |= ibv.SendInline
	}
	l := &lane{qp: qp, awaited: receiveID, send: []ibv.SendRequest{{ID: sendID, Flags: flags, List: []ibv.SGE{message}}}}
	a.qp, a.psn = qp.Num(), rand.Uint32N(1<<24)
	p.lanes, p.local, p.byQP[a.qp] = append(p.lanes, l), append(p.local, a), l
	return nil
}

func (p *player) connect(remote []address) error {
	for i, l := range p.lanes {
		peer := remote[i]
		if (peer.gid != ibv.GID{}) != (p.gidIndex >= 0) {
			return errors.New("only one end has a GID: give -g to both or neither")
		}
		err := l.qp.ReadyToReceive(ibv.ReceiveAttr{
			LID: peer.lid, GID: peer.gid, GIDIndex: max(p.gidIndex, 0), ServiceLevel: uint8(p.serviceLevel),
			QP: peer.qp, PSN: peer.psn, MTU: p.mtu, ResponderDepth: 1, RNRDelay: rnrDelay,
		})
		if err == nil {
			err = l.qp.ReadyToSend(ibv.SendAttr{
				PSN: p.local[i].psn, AckTimeout: ackTimeout, Retry: 7, RNRRetry: ibv.EndlessRNRRetry, InitiatorDepth: 1,
			})
		}
		if err != nil {
			return fmt.Errorf("connect QP %#x to LID %#x, GID %v: %w", l.qp.Num(), peer.lid, peer.gid, err)
		}
	}
	return nil
}

func (p *player) close() (err error) {
	for _, object := range slices.Backward(p.owned) {
		err = errors.Join(err, object.Close())
	}
	if p.dev != nil {
		p.dev.Release()
	}
	return err
}
