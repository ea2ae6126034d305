package integration

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func serveHTTP(t *testing.T, ln net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{Handler: handler}
	served := testbed.Go(func() error { return server.Serve(ln) })
	t.Cleanup(func() {
		_ = server.Close()
		assert.ErrorIs(t, <-served, http.ErrServerClosed)
	})
	return server
}

func newTransport(t *testing.T, n *testbed.Network) *http.Transport {
	transport := &http.Transport{DialContext: n.DialContext, MaxIdleConnsPerHost: 16}
	t.Cleanup(transport.CloseIdleConnections)
	return transport
}

// upgradeToEcho takes the connection from net/http and echoes what follows.
func upgradeToEcho(w http.ResponseWriter, _ *http.Request) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	_, _ = io.Copy(conn, buffered.Reader)
}

func requireUpgradedEcho(t *testing.T, transport *http.Transport, url string, size int) {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
	response, err := transport.RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusSwitchingProtocols, response.StatusCode)

	data := testbed.Bytes(1, size)
	written := testbed.Go(func() error {
		_, err := response.Body.(io.Writer).Write(data)
		return err
	})
	require.NoError(t, expectAll(io.LimitReader(response.Body, int64(size)), data))
	require.NoError(t, testbed.Await(t, written))
}

// A hijack times out a Read, which crypto/tls forgives only if the error says
// that it is temporary.
func TestHijackOverTLS(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		ln, transport := n.Listener(t), newTransport(t, n)
		var serverConfig *tls.Config
		serverConfig, transport.TLSClientConfig = testbed.TLS()
		serveHTTP(t, tls.NewListener(ln, serverConfig), http.HandlerFunc(upgradeToEcho))
		requireUpgradedEcho(t, transport, "https://"+ln.Addr().String(), n.Scale(2<<20))
	})
}

func TestReverseProxy(t *testing.T) {
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		download := testbed.Bytes(2, n.Scale(2<<20))
		left := make(chan error, 1)
		mux := http.NewServeMux()
		mux.HandleFunc("/upgrade", upgradeToEcho)
		mux.HandleFunc("/download", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(download) })
		// The answer is a header alone. With a body, the proxy could close the
		// request's body while its transport still probes it for the end.
		mux.HandleFunc("/upload", func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, expectAll(r.Body, download))
			w.WriteHeader(http.StatusNoContent)
		})
		mux.HandleFunc("/events", func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, "first")
			left <- http.NewResponseController(w).Flush()
			<-r.Context().Done()
			left <- r.Context().Err()
		})
		backend, front := n.Listener(t), n.Listener(t)
		serveHTTP(t, backend, mux)
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: backend.Addr().String()})
		proxy.Transport, proxy.ErrorLog = newTransport(t, n), log.New(io.Discard, "", 0)
		serveHTTP(t, front, proxy)
		base, transport := "http://"+front.Addr().String(), newTransport(t, n)
		client := &http.Client{Transport: transport}

		testbed.All(t, 4, func(int) error { return get(client, base+"/download", download) })

		response, err := client.Post(base+"/upload", "", io.MultiReader(bytes.NewReader(download)))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, http.StatusNoContent, response.StatusCode)

		requireUpgradedEcho(t, transport, base+"/upgrade", n.Scale(1<<20))

		// A flushed piece gets through, and the backend learns that the client left.
		response, err = client.Get(base + "/events")
		require.NoError(t, err)
		require.NoError(t, expectAll(io.LimitReader(response.Body, 5), []byte("first")))
		require.NoError(t, testbed.Await(t, left))
		require.NoError(t, response.Body.Close())
		require.ErrorIs(t, testbed.Await(t, left), context.Canceled)
	})
}

func get(client *http.Client, url string, want []byte) error {
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	return expectAll(response.Body, want)
}

// Shutdown may close a connection that is between requests, so only requests
// whose handler had started before it are sure of their response.
func TestShutdownUnderLoad(t *testing.T) {
	const busyCallers, heldCallers = 4, 4
	onEachTransport(t, func(t *testing.T, n *testbed.Network) {
		small, large := testbed.Bytes(3, 3000), testbed.Bytes(4, n.Scale(2<<20))
		ready, shuttingDown := make(chan struct{}, busyCallers+heldCallers), make(chan struct{})
		mux := http.NewServeMux()
		mux.HandleFunc("/busy", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(small) })
		mux.HandleFunc("/held", func(w http.ResponseWriter, _ *http.Request) {
			ready <- struct{}{}
			<-shuttingDown
			_, _ = w.Write(large)
		})
		ln := n.Listener(t)
		server := serveHTTP(t, ln, mux)
		server.RegisterOnShutdown(func() { close(shuttingDown) })

		var stopping atomic.Bool
		// Each caller has one connection, and dials no more once the port is free.
		newClient := func() *http.Client {
			transport := newTransport(t, n)
			transport.MaxConnsPerHost = 1
			transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				if stopping.Load() {
					return nil, http.ErrServerClosed
				}
				return n.DialContext(ctx, network, address)
			}
			return &http.Client{Transport: transport}
		}
		base := "http://" + ln.Addr().String()
		var callers []<-chan error
		for range heldCallers {
			callers = append(callers, testbed.Go(func() error { return get(newClient(), base+"/held", large) }))
		}
		for range busyCallers {
			callers = append(callers, testbed.Go(func() error {
				for client, calls := newClient(), 1; ; calls++ {
					err := get(client, base+"/busy", small)
					if err != nil && !errors.Is(err, errWrongBytes) && stopping.Load() {
						return nil
					}
					if err != nil {
						return err
					}
					if calls == 10 {
						ready <- struct{}{}
					}
				}
			}))
		}
		for range callers {
			testbed.Await(t, ready)
		}

		stopping.Store(true)
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		require.NoError(t, server.Shutdown(ctx))
		for _, caller := range callers {
			assert.NoError(t, testbed.Await(t, caller))
		}
	})
}
