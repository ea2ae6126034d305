//go:build linux

package rnethttp

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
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

	assert.Contains(t, html.Body.String(), fmt.Sprintf("<td>%d / %d<td>", os.Getpid(), os.Geteuid()))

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

func TestShowsEachTransportsShare(t *testing.T) {
	render := func(transports map[string]rnet.TransportStats) (html, shares string) {
		rep := report{Stats: rnet.Stats{Transports: transports}, Shares: sharesOf(transports)}
		var body strings.Builder
		require.NoError(t, page.Execute(&body, rep))
		document, err := json.Marshal(rep.Shares)
		require.NoError(t, err)
		return regexp.MustCompile(`<meter.*?</meter> `).ReplaceAllString(body.String(), ""), string(document)
	}
	html, shares := render(map[string]rnet.TransportStats{
		"rdma": {}, "shm": {Conns: 3, BytesSent: 4000, BytesReceived: 5999}, "tcp": {Conns: 1, BytesReceived: 1},
	})
	assert.Contains(t, html, "<td>rdma<td>0<td>0.0%<td>0 B<td>0 B<td>0.0%\n")
	assert.Contains(t, html, "<td>shm<td>3<td>75.0%<td>3.9 KiB<td>5.9 KiB<td>&gt;99.9%\n")
	assert.Contains(t, html, "<td>tcp<td>1<td>25.0%<td>0 B<td>1 B<td>&lt;0.1%\n")
	assert.JSONEq(t, `{"rdma":{"conns":0,"bytes":0},"shm":{"conns":75,"bytes":99.99},"tcp":{"conns":25,"bytes":0.01}}`, shares)

	html, shares = render(map[string]rnet.TransportStats{"tcp": {}})
	assert.Contains(t, html, "<td>tcp<td>0<td>-<td>0 B<td>0 B<td>-\n")
	assert.JSONEq(t, `{"tcp":{"conns":null,"bytes":null}}`, shares)
}
