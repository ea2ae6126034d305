//go:build linux

package rnethttp

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func request(method, target, accept string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(method, target, nil)
	r.Header.Set("Accept", accept)
	w := httptest.NewRecorder()
	Handler().ServeHTTP(w, r)
	return w
}

func TestListsLiveConnections(t *testing.T) {
	ln, err := rnet.Listen("shm", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	client, err := rnet.Dial("shm", ln.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := ln.Accept()
	require.NoError(t, err)
	defer server.Close()
	_, err = client.Write(make([]byte, 3<<10))
	require.NoError(t, err)
	_, err = io.ReadFull(server, make([]byte, 3<<10))
	require.NoError(t, err)

	html := request(http.MethodGet, "/", "text/html")
	assert.Equal(t, "text/html; charset=utf-8", html.Header().Get("Content-Type"))
	assert.Contains(t, html.Body.String(), "<td>"+client.LocalAddr().String())
	assert.Contains(t, html.Body.String(), "<td>3.0 KiB")

	var all, first report
	require.NoError(t, json.Unmarshal(request(http.MethodGet, "/", "application/json").Body.Bytes(), &all))
	sent := map[string]uint64{}
	for _, conn := range all.Conns {
		sent[conn.Local] = conn.BytesSent
	}
	assert.Equal(t, uint64(3<<10), sent[client.LocalAddr().String()])
	assert.Contains(t, sent, server.LocalAddr().String())

	require.NoError(t, json.Unmarshal(request(http.MethodGet, "/?format=json&limit=1", "").Body.Bytes(), &first))
	assert.Len(t, first.Conns, 1)
	assert.Positive(t, first.Omitted)
	assert.Contains(t, request(http.MethodGet, "/?limit=1", "").Body.String(), `href="?format=json&amp;limit=1"`)
}

func TestRefusesBadRequests(t *testing.T) {
	for _, query := range []string{"limit=x", "limit=-1", "limit=100001", "format=xml"} {
		assert.Equal(t, http.StatusBadRequest, request(http.MethodGet, "/?"+query, "").Code, query)
	}
	assert.Equal(t, http.StatusMethodNotAllowed, request(http.MethodPost, "/", "").Code)
}

func TestPeersTextStaysText(t *testing.T) {
	var body strings.Builder
	require.NoError(t, page.Execute(&body, report{Conns: []rnet.ConnStats{{Remote: "[fe80::1%<script>]:1", LastMove: "failed: <script>"}}}))
	assert.Contains(t, body.String(), "%&lt;script&gt;")
	assert.Contains(t, body.String(), "failed: &lt;script&gt;")
	assert.NotContains(t, body.String(), "<script>")
}
