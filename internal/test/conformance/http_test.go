//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestHTTP(t *testing.T) {
	testbed.Run(t, 0, func(t *testing.T, n *testbed.Network) {
		var connections atomic.Int32
		server := &http.Server{
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, err := io.ReadAll(r.Body)
				assert.NoError(t, err)
				assert.NoError(t, write(w, body))
			}),
			ConnState: func(_ net.Conn, state http.ConnState) {
				if state == http.StateNew {
					connections.Add(1)
				}
			},
		}
		ln := n.Listener(t)
		served := testbed.Go(func() error { return server.Serve(ln) })
		defer server.Close()

		const callers = 4
		sizes := []int{0, 1, 100, 4097, n.Scale(1<<20) + 1}
		rounds := max(2, n.Scale(3))
		testbed.All(t, callers, func(caller int) error {
			transport := &http.Transport{DialContext: n.DialContext}
			defer transport.CloseIdleConnections()
			for i := range rounds * len(sizes) {
				body := testbed.Bytes(uint64(caller<<16|i), sizes[i%len(sizes)])
				if err := postAndCompare(&http.Client{Transport: transport}, "http://"+ln.Addr().String(), body); err != nil {
					return err
				}
			}
			return nil
		})
		// On a busy machine net/http drops a connection now and then by itself.
		assert.Less(t, int(connections.Load()), callers*rounds*len(sizes), "no connection was kept alive")
		require.NoError(t, server.Close())
		require.ErrorIs(t, testbed.Await(t, served), http.ErrServerClosed)
	})
}

func postAndCompare(client *http.Client, url string, body []byte) error {
	response, err := client.Post(url, "application/octet-stream", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	echo, err := io.ReadAll(response.Body)
	if err == nil && !bytes.Equal(body, echo) {
		err = fmt.Errorf("sent %d bytes and got %d others back, with status %s", len(body), len(echo), response.Status)
	}
	return err
}

func TestHealthyHTTPCountsNoFault(t *testing.T) {
	testbed.Run(t, testbed.Kernel|testbed.Simulated|testbed.DataOnly, func(t *testing.T, n *testbed.Network) {
		faults := func() (count uint64) {
			for _, d := range rnet.ReadStats().Devices {
				for status, failed := range d.FailedCompletions {
					if status != ibv.StatusFlushed.String() {
						count += failed
					}
				}
			}
			return count
		}
		before, ln := faults(), n.Listener(t)
		server := http.Server{Handler: http.NotFoundHandler()}
		served := testbed.Go(func() error { return server.Serve(ln) })
		client := http.Client{Transport: &http.Transport{DialContext: n.DialContext, DisableKeepAlives: true}}
		testbed.All(t, 8, func(int) error {
			for range n.Scale(160) {
				response, err := client.Get("http://" + ln.Addr().String())
				if err != nil {
					return err
				}
				if err := errors.Join(errOf(io.Copy(io.Discard, response.Body)), response.Body.Close()); err != nil {
					return err
				}
			}
			return nil
		})
		require.NoError(t, server.Shutdown(t.Context()))
		require.ErrorIs(t, testbed.Await(t, served), http.ErrServerClosed)
		require.Equal(t, before, faults())
	})
}
