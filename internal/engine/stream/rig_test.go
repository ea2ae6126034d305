package stream

import (
	"cmp"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// bytesAt returns the n bytes that every test's stream has at an offset.
func bytesAt(offset, n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte((offset + i) % 251)
	}
	return p
}

// unmapped returns memory that faults: no system maps the lowest addresses.
func unmapped(n int) []byte { return unsafe.Slice((*byte)(unsafe.Add(nil, 4096)), n) }

const (
	segment = 1024
	// full and short are the most data in a segment, and in an inline message.
	full, short = segment - wire.HeaderSize, sizing.MaxInline - wire.HeaderSize
	// These stand in a message's kind for what else the peer can see.
	probe, disconnect wire.Type = 254, 255
)

// A message is a request as the sender posts it.
type message struct {
	kind            wire.Type
	flags           wire.Flags
	credits, length int
	// opened is how far the limit lies past the first window.
	opened int
	// chained says that the next request shares its doorbell.
	signaled, chained bool
}

// terms are the peer's hello and the sender's device. Zero values are roomy.
type terms struct {
	credits, window, segment int
	srq                      bool
	device                   func(*ibv.DeviceAttr)
}

// A senderTest owns a sender's queue pair, and plays its peer. The test holds mu
// except in wait and complete, and no completion comes until it calls complete.
type senderTest struct {
	sender
	ignorer
	t  *testing.T
	mu progress.Mutex
	// posted and payloads are what the test has yet to want.
	posted   []message
	payloads []byte
	// written and wanted are the offsets of the next byte to write, and to want.
	written, wanted int
	writerWaits     bool
}

func testSender(t *testing.T, with terms, test func(*senderTest)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		tc, incoming := &senderTest{t: t}, new(window)
		incoming.init(buffers.NewUnread(0), 0)
		incoming.Advertise(firstWindow)
		tc.init(&Setup{}, new(queuepair.QueuePair), incoming, func(b *buffers.Buffer) {
			tc.mu.Lock()
			defer tc.mu.Unlock()
			tc.takeOffer(b, tc.writerWaits)
		})
		tc.connect(with)
		tc.mu.Lock()
		defer tc.mu.Unlock()
		tc.agree(wire.Hello{Credits: cmp.Or(with.credits, 32), Window: cmp.Or(with.window, 1<<20), Segment: cmp.Or(with.segment, 2*segment)})
		tc.qp.Establish()
		test(tc)
		tc.wantIdle("the test has wanted every message")
	})
}

func (tc *senderTest) connect(with terms) {
	t, fabric := tc.t, ibvtest.NewFabric(tc.t, ibvtest.Config{MaxInline: segment, Memlock: 16 << 20})
	devices := queuepair.NewDevices(buffers.NewPinned(16<<20), sizing.Options{SegmentSize: segment, NoSRQ: !with.srq})
	t.Cleanup(devices.Close)
	host, addr := fabric.Host(netip.MustParseAddr("10.0.0.1")), netip.MustParseAddrPort("10.0.0.2:1")
	ln, err := fabric.Host(addr.Addr()).Listen(addr, ibv.ListenOptions{})
	require.NoError(t, err)
	defer func() { _ = ln.Close() }()
	near, err := host.Resolve(t.Context(), addr, ibv.DialOptions{})
	require.NoError(t, err)
	device := &editedDevice{near.Device(), near.Device().Attr()}
	if with.device != nil {
		with.device(&device.attr)
	}
	require.NoError(t, tc.qp.Create(t.Context(), devices, watchedEndpoint{near, device, tc}, &tc.mu, tc))
	connected := make(chan error, 1)
	go func() {
		_, err := tc.qp.Connect(t.Context(), nil)
		connected <- tc.qp.EndSetup(err)
	}()
	far, err := ln.Accept()
	require.NoError(t, err)
	var peer queuepair.QueuePair
	require.NoError(t, peer.Create(t.Context(), devices, far, new(progress.Mutex), ignorer{}))
	require.NoError(t, peer.EndSetup(peer.Accept(nil)))
	require.NoError(t, <-connected)
	synctest.Wait()
	host.Pause()
	t.Cleanup(host.Resume)
}

// An ignorer is an owner that does nothing.
type ignorer struct{}

func (ignorer) OnMessage([]byte, *buffers.Buffer) (bool, error) { return false, nil }
func (ignorer) OnCompletions(bool)                              {}
func (ignorer) OnDraining()                                     {}
func (ignorer) OnEnded()                                        {}
func (ignorer) OnShare()                                        {}
func (ignorer) OnPortDown()                                     {}
func (ignorer) OnReleased()                                     {}

func (tc *senderTest) OnCompletions(bool) { tc.advance() }
func (tc *senderTest) OnDraining()        { tc.posted = append(tc.posted, message{kind: disconnect}) }

type editedDevice struct {
	ibv.Device
	attr ibv.DeviceAttr
}

func (d *editedDevice) Attr() ibv.DeviceAttr { return d.attr }

type watchedEndpoint struct {
	ibv.Endpoint
	device ibv.Device
	tc     *senderTest
}

func (e watchedEndpoint) Device() ibv.Device { return e.device }

func (e watchedEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd, cfg)
	return watchedQP{qp, e.tc}, err
}

type watchedQP struct {
	ibv.QP
	tc *senderTest
}

// PostSend notes the requests. Like a device that copies on post, it refuses memory that faults.
func (q watchedQP) PostSend(requests []ibv.SendRequest) (int, error) {
	for i, r := range requests {
		m := message{kind: probe, signaled: r.Flags&ibv.SendSignaled != 0, chained: i < len(requests)-1}
		if r.Op == ibv.OpSend {
			var whole []byte
			for _, entry := range r.List {
				if _, ok := guarded.Copy(make([]byte, len(entry.Buf)), entry.Buf); !ok {
					return 0, syscall.EFAULT
				}
				whole = append(whole, entry.Buf...)
			}
			var h wire.Header
			require.NoError(q.tc.t, parseMessage(&h, whole))
			m.kind, m.flags, m.credits, m.length, m.opened = h.Type, h.Flags, int(h.Credits), int(h.Length), int(h.Limit-firstWindow)
			q.tc.payloads = append(q.tc.payloads, whole[wire.HeaderSize:]...)
		}
		q.tc.posted = append(q.tc.posted, m)
	}
	return q.QP.PostSend(requests)
}

// complete hands over the completions of all that has been posted.
func (tc *senderTest) complete() {
	tc.mu.Unlock()
	defer tc.mu.Lock()
	tc.qp.Poller().TryPoll()
}

// wait lets the send pool's goroutines and timers run.
func (tc *senderTest) wait(d time.Duration) {
	tc.mu.Unlock()
	defer tc.mu.Lock()
	time.Sleep(d)
	synctest.Wait()
}

// hear takes a message of the peer's, which is then owed a credit.
func (tc *senderTest) hear(h wire.Header) {
	tc.t.Helper()
	require.NoError(tc.t, tc.takeGrants(&h))
	tc.advance()
}

// oweCredits hears messages until n are owed.
func (tc *senderTest) oweCredits(n int) {
	for _, owed := tc.credits.Load(); owed < n; owed++ {
		tc.hear(wire.Header{})
	}
}

// read has the program read n more bytes from the peer.
func (tc *senderTest) read(n int) {
	require.NoError(tc.t, tc.incoming.Arrived(n))
	tc.incoming.Consumed(n)
	tc.advance()
}

// write offers the next n bytes, and returns how many were accepted.
func (tc *senderTest) write(n int) int { return tc.offer(n, false) }

// coalesce is write for bytes that may stay behind a signaled send.
func (tc *senderTest) coalesce(n int) int { return tc.offer(n, true) }

func (tc *senderTest) offer(n int, coalesce bool) int {
	n, ok := tc.accept(bytesAt(tc.written, n), coalesce)
	require.True(tc.t, ok, "sound memory does not fault")
	tc.written += n
	return n
}

// wantMessage wants exactly these, with the next bytes written as their payload.
func (tc *senderTest) wantMessage(why string, want ...message) {
	tc.t.Helper()
	require.Equal(tc.t, want, tc.posted, why)
	require.True(tc.t, slices.Equal(bytesAt(tc.wanted, len(tc.payloads)), tc.payloads), "wrong payload: %s", why)
	tc.wanted += len(tc.payloads)
	tc.posted, tc.payloads = nil, nil
}

func (tc *senderTest) wantIdle(why string) {
	tc.t.Helper()
	tc.wantMessage(why)
}

// wantStall wants a write to be refused, and counted in stalls.
func (tc *senderTest) wantStall(why string, stalls *uint64) {
	tc.t.Helper()
	before := *stalls
	require.Zero(tc.t, tc.write(full), why)
	tc.wantIdle(why)
	tc.countStall()
	require.Equal(tc.t, before+1, *stalls, why)
}

func (tc *senderTest) wantBuffersOut(why string, want int) {
	tc.t.Helper()
	require.Equal(tc.t, want, tc.pool().Usage().InUse/segment, why)
}
