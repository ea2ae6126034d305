package stream_test

import (
	"net/netip"
	"slices"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

const (
	rawReceives = 256
	rawSendSize = 2 * segment
)

var rawHello = wire.Hello{Versions: stream.Versions, Credits: 64, Segment: wire.MinSegment, Window: 1000}

// A rawPeer speaks verbs on a simulated host of its own, and so can send what
// no stack would.
type rawPeer struct {
	w        *world
	endpoint ibv.Endpoint
	cq       ibv.CQ
	qp       ibv.QP
	mr       ibv.MR
	// terms are the stack's, and heard the headers that it has sent.
	terms wire.Hello
	heard []wire.Header
}

func (w *world) rawPeer(endpoint ibv.Endpoint) *rawPeer {
	t, r := w.t, &rawPeer{w: w, endpoint: endpoint}
	pd, err := endpoint.Device().AllocPD()
	require.NoError(t, err)
	r.mr, err = pd.AllocMR(rawSendSize+rawReceives*wire.MinSegment, ibv.AccessLocalWrite)
	require.NoError(t, err)
	r.cq, err = endpoint.Device().CreateCQ(ibv.CQConfig{Entries: 2 * rawReceives})
	require.NoError(t, err)
	r.qp, err = endpoint.CreateQP(pd, ibv.QPConfig{CQ: r.cq, SendDepth: 1, RecvDepth: rawReceives})
	require.NoError(t, err)
	t.Cleanup(func() { _, _, _, _, _ = r.qp.Close(), r.cq.Close(), r.mr.Close(), pd.Close(), endpoint.Close() })
	for id := range uint64(rawReceives) {
		r.postReceive(id)
	}
	return r
}

func (r *rawPeer) receiveBuffer(id uint64) []byte {
	return r.mr.Bytes()[rawSendSize+id*wire.MinSegment:][:wire.MinSegment]
}

func (r *rawPeer) postReceive(id uint64) {
	_, err := r.qp.PostRecv([]ibv.RecvRequest{{ID: id, SGE: ibv.SGE{Buf: r.receiveBuffer(id), Key: r.mr.LocalKey()}}})
	require.NoError(r.w.t, err)
}

// rawDial sends the server a request, and no opening message.
func (w *world) rawDial(request []byte) (*rawPeer, error) {
	endpoint, err := w.net.Host(w.nextIP()).Resolve(w.t.Context(), w.server.addr, ibv.DialOptions{})
	require.NoError(w.t, err)
	r := w.rawPeer(endpoint)
	reply, err := endpoint.Connect(w.t.Context(), ibv.ConnParams{PrivateData: request})
	if err == nil {
		r.terms, err = wire.ParseHello(reply, stream.Versions)
	}
	synctest.Wait()
	return r, err
}

// rawOpen returns both ends of a connection from a raw peer to the server.
func (w *world) rawOpen(hello wire.Hello) (*rawPeer, *rsock.Conn) {
	r, err := w.rawDial(hello.Marshal())
	require.NoError(w.t, err)
	r.send(wire.Header{Type: stream.MsgOpen}, nil)
	c, err := w.server.ln.AcceptConn()
	require.NoError(w.t, err)
	return r, c
}

// dialRaw has the client dial a raw listener, which answers as it likes.
func (w *world) dialRaw(answer func(ibv.Endpoint) error) (r *rawPeer, c *rsock.Conn, err error) {
	ip := w.nextIP()
	ln, err := w.net.Host(ip).Listen(netip.AddrPortFrom(ip, 0), ibv.ListenOptions{})
	require.NoError(w.t, err)
	defer func() { _ = ln.Close() }()
	dialed := start(func() (err error) {
		c, err = w.dial(w.client, ln.Addr())
		return err
	})
	endpoint, err := ln.Accept()
	require.NoError(w.t, err)
	r = w.rawPeer(endpoint)
	r.terms, err = wire.ParseHello(endpoint.PrivateData(), stream.Versions)
	require.NoError(w.t, err)
	require.NoError(w.t, answer(endpoint))
	err = <-dialed
	r.poll()
	return r, c, err
}

func acceptWith(reply []byte) func(ibv.Endpoint) error {
	return func(e ibv.Endpoint) error { return e.Accept(ibv.ConnParams{PrivateData: reply}) }
}

func frame(h wire.Header, data []byte) []byte {
	message := slices.Concat(make([]byte, wire.HeaderSize), data)
	wire.PutHeader(message, h.Type, h.Flags, h.Credits, h.Length, h.Share, h.Grip, h.Limit)
	return message
}

func (r *rawPeer) send(h wire.Header, data []byte) bool { return r.sendBytes(frame(h, data)) }

func (r *rawPeer) sendData(data []byte) bool {
	return r.send(wire.Header{Type: stream.MsgData, Length: uint32(len(data))}, data)
}

// sendBytes waits for the stack to act on message, and reports whether the
// connection was there to carry it.
func (r *rawPeer) sendBytes(message []byte) bool {
	request := ibv.SendRequest{ID: rawReceives, Flags: ibv.SendSignaled}
	if n := copy(r.mr.Bytes()[:rawSendSize], message); n > 0 {
		request.List = []ibv.SGE{{Buf: r.mr.Bytes()[:n], Key: r.mr.LocalKey()}}
	}
	_, err := r.qp.PostSend([]ibv.SendRequest{request})
	require.NoError(r.w.t, err)
	delivered := r.poll()
	if !delivered {
		idle(time.Second)
		r.poll()
	}
	return delivered
}

func (r *rawPeer) poll() (delivered bool) {
	synctest.Wait()
	var completions [2 * rawReceives]ibv.Completion
	n, err := r.cq.Poll(completions[:])
	require.NoError(r.w.t, err)
	for _, wc := range completions[:n] {
		switch {
		case wc.Status != ibv.StatusSuccess:
		case wc.ID == rawReceives:
			delivered = true
		default:
			var h wire.Header
			err := h.Parse(r.receiveBuffer(wc.ID)[:wc.Len])
			require.NoError(r.w.t, err)
			r.heard = append(r.heard, h)
			r.postReceive(wc.ID)
		}
	}
	return delivered
}

// flood sends up to n updates while keeping to the rules on credits, and returns
// how many the stack put up with.
func (r *rawPeer) flood(n int) (sent int) {
	for ; sent < n; sent++ {
		owed := len(r.heard)
		r.heard = nil
		if !r.send(wire.Header{Type: stream.MsgUpdate, Credits: uint16(owed)}, nil) {
			break
		}
	}
	return sent
}
