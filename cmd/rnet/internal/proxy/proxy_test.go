package proxy

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

func TestOnlyThisHostAndAllowedPeersSeeThePage(t *testing.T) {
	handler := new(Proxy).statusHandler(endpoint.Options{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/28")}}.Admits)
	status := func(path, peer string) int {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
		r.RemoteAddr = peer
		handler.ServeHTTP(w, r)
		return w.Code
	}
	assert.Equal(t, http.StatusOK, status(PagePath, "192.0.2.1:1"))
	assert.Equal(t, http.StatusOK, status(PagePath, "[::1]:1"))
	assert.Equal(t, http.StatusForbidden, status(PagePath, "192.0.2.99:1"))
	assert.Equal(t, http.StatusOK, status(MetricsPath, "192.0.2.99:1"))
}

func TestTheWaitForAnEmptyBacklogIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Proxy
		wait := func() time.Duration {
			began := time.Now()
			p.awaitEmptyBacklog(t.Context())
			return time.Since(began)
		}
		assert.Equal(t, 50*time.Millisecond, wait())

		for _, gap := range []time.Duration{time.Millisecond, 21 * time.Millisecond} {
			done := make(chan struct{})
			go func() {
				defer close(done)
				for range 2 * time.Second / gap {
					time.Sleep(gap)
					p.relays.Add(1)
				}
			}()
			assert.Equal(t, time.Second, wait(), "with a client every %v", gap)
			<-done
		}
	})
}
