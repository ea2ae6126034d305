package proxy

import (
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/net/netutil"

	"github.com/rsock-go/rnet/internal/series"
	"github.com/rsock-go/rnet/rnethttp"
)

// The paths of [Proxy.ServeStatus].
const (
	MetricsPath = "/metrics"
	PagePath    = "/debug/rnet"
)

// These keep the status server's clients from using up what the relays need.
const (
	maxStatusConns  = 32
	maxHeaderBytes  = 16 << 10
	requestTimeout  = 10 * time.Second // also for a connection that is idle
	responseTimeout = 30 * time.Second
)

// ServeStatus serves the metrics and the status page in the background, until stop is called.
// The page names clients, so only this host and the peers that admits allows may see it.
func (p *Proxy) ServeStatus(ln net.Listener, admits func(netip.AddrPort) bool) (stop func()) {
	server := &http.Server{
		Handler:     p.statusHandler(admits),
		ReadTimeout: requestTimeout, WriteTimeout: responseTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelWarn),
	}
	go func() {
		if err := server.Serve(netutil.LimitListener(ln, maxStatusConns)); !errors.Is(err, http.ErrServerClosed) {
			p.Log.Warn("metrics are no longer served", "error", err.Error())
		}
	}()
	return func() { _ = server.Close() }
}

func (p *Proxy) statusHandler(admits func(netip.AddrPort) bool) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler(PagePath, http.StatusFound))
	mux.HandleFunc("GET "+MetricsPath, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", series.TextType)
		_, _ = w.Write(series.Text(append(p.families(), series.Read()...))) // the client may have left
	})
	mux.HandleFunc(PagePath, func(w http.ResponseWriter, r *http.Request) {
		if peer, _ := netip.ParseAddrPort(r.RemoteAddr); !peer.Addr().IsLoopback() && !admits(peer) {
			http.Error(w, "the proxy's -allow does not list "+peer.Addr().String(), http.StatusForbidden)
			return
		}
		rnethttp.Handler().ServeHTTP(w, r)
	})
	return mux
}

func (p *Proxy) families() []series.Family {
	var draining float64
	if p.draining.Load() {
		draining = 1
	}
	var t series.Table
	t.Gauge("rnet_proxy_relays", "Clients that are being served.")(float64(p.open.Load()))
	t.Gauge("rnet_proxy_relays_limit", "The most clients that may be served at once.")(float64(p.MaxConns))
	t.Counter("rnet_proxy_relays_total", "Clients for which the target was dialed.")(float64(p.relays.Load()))
	t.Counter("rnet_proxy_failed_dials_total", "Clients that were reset because the dial of the target failed.")(float64(p.failedDials.Load()))
	t.Counter("rnet_proxy_refused_total", "Clients that were reset because too many were being served.")(float64(p.refused.Load()))
	t.Gauge("rnet_proxy_draining", "1 once the proxy has been told to stop, and else 0.")(draining)
	return t.Families()
}
