// Package rnethttp shows a process's connections and devices over HTTP: each
// transport's share, and the paths on shm and RDMA, which ss cannot see.
//
//	mux.Handle("/debug/rnet", rnethttp.Handler())
//
// The page names peers' addresses, so serve it where you would serve pprof.
package rnethttp

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
	"html/template"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const defaultLimit, maxLimit = 1000, 100_000

//go:embed page.html
var pageSource string

var page = template.Must(template.New("page").Funcs(template.FuncMap{
	"size":   size,
	"amount": amount,
	"bytes":  func(n int) string { return size(uint64(n)) },
	"big":    func(n int64) string { return size(uint64(n)) },
	"age":    func(t time.Time) time.Duration { return time.Since(t).Round(time.Second) },
}).Parse(pageSource))

type report struct {
	rnet.Stats
	Shares map[string]share `json:"shares"`
	Conns  []rnet.ConnStats `json:"conns"`
	// Omitted counts the live connections past the limit.
	Omitted int `json:"omitted"`
	Limit   int `json:"-"`
}

// Handler serves a page, or JSON to a request with format=json in its query or
// application/json in its Accept header. It lists the oldest 1,000 connections,
// or up to 100,000 with limit=N.
func Handler() http.Handler { return http.HandlerFunc(serve) }

func serve(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "only GET and HEAD are served", http.StatusMethodNotAllowed)
		return
	}
	limit, asJSON, err := parseQuery(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	rep := report{Stats: rnet.ReadStats(), Conns: rnet.LiveConns(limit), Limit: limit}
	rep.Shares, rep.Omitted = sharesOf(rep.Transports), max(rep.Live-limit, 0)

	var body bytes.Buffer
	contentType := "text/html; charset=utf-8"
	if asJSON {
		contentType, err = "application/json", json.NewEncoder(&body).Encode(rep)
	} else {
		err = page.Execute(&body, rep)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = body.WriteTo(w) // the client may have left
}

func parseQuery(r *http.Request) (limit int, asJSON bool, err error) {
	query := r.URL.Query()
	limit = defaultLimit
	if query.Has("limit") {
		if limit, err = strconv.Atoi(query.Get("limit")); err != nil || limit < 0 || limit > maxLimit {
			return 0, false, fmt.Errorf("limit must be a number from 0 to %d", maxLimit)
		}
	}
	switch format := query.Get("format"); format {
	case "":
		return limit, strings.Contains(r.Header.Get("Accept"), "application/json"), nil
	case "json", "html":
		return limit, format == "json", nil
	default:
		return 0, false, fmt.Errorf("format must be html or json, not %q", format)
	}
}

func size(n uint64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	value, unit := units.ScaleBytes(float64(n))
	return fmt.Sprintf("%.1f %s", value, unit)
}
