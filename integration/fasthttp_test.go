package integration

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/valyala/fasthttp"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestFastHTTP(t *testing.T) {
	const callers = 4
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		server := &fasthttp.Server{
			Handler:      func(ctx *fasthttp.RequestCtx) { ctx.SetBody(ctx.PostBody()) },
			TCPKeepalive: true,
			ReadTimeout:  testbed.Patience,
			WriteTimeout: testbed.Patience,
			// The goroutine that retires workers sleeps this long before it ends.
			MaxIdleWorkerDuration: 100 * time.Millisecond,
		}
		ln := n.Listener(t)
		served := testbed.Go(func() error { return server.Serve(ln) })
		client := &fasthttp.HostClient{
			Addr:                ln.Addr().String(),
			Dial:                func(address string) (net.Conn, error) { return n.Dial(t.Context(), address) },
			MaxIdleConnDuration: time.Second,
		}
		testbed.All(t, callers, func(caller int) error {
			var request fasthttp.Request
			var response fasthttp.Response
			request.SetRequestURI("http://" + client.Addr)
			request.Header.SetMethod(fasthttp.MethodPost)
			for size := 1; size < n.Scale(2<<20); size = size*2 + caller {
				request.SetBody(testbed.Bytes(uint64(caller), size))
				if err := client.DoTimeout(&request, &response, testbed.Patience); err != nil {
					return err
				}
				if err := same(request.Body(), response.Body()); err != nil {
					return err
				}
			}
			return nil
		})
		client.CloseIdleConnections()
		require.NoError(t, server.Shutdown())
		require.NoError(t, testbed.Await(t, served))
	})
}
