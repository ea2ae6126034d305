package work

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/hashicorp/yamux"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

// authority is never resolved: every dial goes to the peer.
const authority = "bench.invalid"

const yamuxMessage = 64 << 10

// httpRequests gives each caller a keep-alive connection of its own.
func (c *Client) httpRequests(callers int) (stats.Figures, error) {
	workers := make([]*worker, callers)
	for i := range workers {
		transport := &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) { return c.dial(c.Peers[0]) },
		}
		request, err := http.NewRequest(http.MethodGet, "http://"+authority+"/", nil)
		if err != nil {
			return nil, err
		}
		workers[i] = &worker{op: func() error { return get(transport, request) }}
		if err := workers[i].op(); err != nil {
			return nil, err
		}
	}
	return c.measure(0, workers...)
}

func serveHTTP(_ *Server, ln net.Listener) error {
	body := pattern(smallMessage)
	return http.Serve(ln, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(body)
	}))
}

func get(transport *http.Transport, request *http.Request) error {
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	n, err := io.Copy(io.Discard, response.Body)
	if err == nil && (response.StatusCode != http.StatusOK || n != smallMessage) {
		err = fmt.Errorf("HTTP status %d with %d bytes, want 200 with %d", response.StatusCode, n, smallMessage)
	}
	return err
}

func quietYamux() *yamux.Config {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	return config
}

func (c *Client) yamuxBulk(streams int) (stats.Figures, error) {
	conn, err := c.dial(c.Peers[0])
	if err != nil {
		return nil, err
	}
	session, err := yamux.Client(conn, quietYamux())
	if err != nil {
		return nil, err
	}
	message := pattern(yamuxMessage)
	workers := make([]*worker, streams)
	for i := range workers {
		stream, err := session.Open()
		if err != nil {
			return nil, err
		}
		if err := sendOpening(stream, modeSink, len(message)); err != nil {
			return nil, err
		}
		workers[i] = (&sender{conn: stream, message: message}).worker()
	}
	return c.measure(len(message), workers...)
}

func serveYamux(s *Server, ln net.Listener) error {
	return s.accept(ln, func(conn net.Conn) error {
		session, err := yamux.Server(conn, quietYamux())
		if err != nil {
			return err
		}
		return serveStreams(s, session)
	})
}
