package ibv_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"sync"
	"testing"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// The connection manager joins two simulated hosts, and one sends a message.
// On adapters, each provider comes from rdmacore.New.
func Example_connect() {
	fabric := ibvtest.NewFabric(outsideATest{}, ibvtest.Config{})
	addr := netip.MustParseAddrPort("10.0.0.2:7471")
	client, server := fabric.Host(netip.MustParseAddr("10.0.0.1")), fabric.Host(addr.Addr())

	listener := must(server.Listen(addr, ibv.ListenOptions{}))
	defer listener.Close()
	var both sync.WaitGroup
	both.Go(func() { fmt.Println(receive(context.Background(), listener)) })
	both.Go(func() { send(context.Background(), client, addr, "hello") })
	both.Wait()
	// Output: hello
}

func send(ctx context.Context, provider ibv.Provider, to netip.AddrPort, message string) {
	endpoint := must(provider.Resolve(ctx, to, ibv.DialOptions{}))
	withQP(endpoint, func(qp ibv.QP, cq ibv.CQ, buffer ibv.SGE) {
		must(endpoint.Connect(ctx, ibv.ConnParams{Retry: 6}))
		buffer.Buf = buffer.Buf[:copy(buffer.Buf, message)]
		must(qp.PostSend([]ibv.SendRequest{{Flags: ibv.SendSignaled, List: []ibv.SGE{buffer}}}))
		await(ctx, cq)
		check(endpoint.Disconnect())
	})
}

func receive(ctx context.Context, listener ibv.Listener) (message string) {
	endpoint := must(listener.Accept())
	withQP(endpoint, func(qp ibv.QP, cq ibv.CQ, buffer ibv.SGE) {
		must(qp.PostRecv([]ibv.RecvRequest{{SGE: buffer}})) // before the peer can send
		connected, ended := context.WithCancel(ctx)
		defer ended()
		check(endpoint.Accept(ibv.ConnParams{OnEvent: func(event ibv.Event) {
			if event.Type != ibv.EventEstablished {
				ended()
			}
		}}))
		message = string(buffer.Buf[:await(ctx, cq).Len])
		<-connected.Done() // the sender may still need this QP's acknowledgement
	})
	return message
}

// withQP gives an endpoint a QP and a buffer, and afterwards closes all in order.
func withQP(endpoint ibv.Endpoint, use func(ibv.QP, ibv.CQ, ibv.SGE)) {
	defer endpoint.Close()
	pd := must(endpoint.Device().AllocPD())
	defer pd.Close()
	mr := must(pd.AllocMR(4096, ibv.AccessLocalWrite))
	defer mr.Close()
	cq := must(endpoint.Device().CreateCQ(ibv.CQConfig{Entries: 2}))
	defer cq.Close()
	qp := must(endpoint.CreateQP(pd, ibv.QPConfig{CQ: cq, SendDepth: 1, RecvDepth: 1}))
	defer qp.Close()
	use(qp, cq, ibv.SGE{Buf: mr.Bytes(), Key: mr.LocalKey()})
}

func await(ctx context.Context, cq ibv.CQ) ibv.Completion {
	var done [1]ibv.Completion
	must(ibv.WaitCompletions(ctx, cq, done[:]))
	check(done[0].Err())
	return done[0]
}

// outsideATest ends the program when the simulator finds a misuse.
type outsideATest struct{ testing.TB }

func (outsideATest) Helper()                           {}
func (outsideATest) Cleanup(func())                    {}
func (outsideATest) Errorf(format string, args ...any) { log.Fatalf(format, args...) }
func (outsideATest) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
