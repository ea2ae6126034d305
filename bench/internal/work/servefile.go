package work

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

// copyBuffer is what io.Copy reads into, on its way to a file or a hash.
const copyBuffer = 32 << 10

func (c *Client) downloads(size int) (stats.Figures, error) {
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return c.dial(c.Peers[0]) },
	}
	request, err := http.NewRequest(http.MethodGet, "http://"+authority+"/file", nil)
	if err != nil {
		return nil, err
	}
	buf := make([]byte, copyBuffer)
	download := func(to io.Writer) error {
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		n, err := io.CopyBuffer(to, response.Body, buf)
		if err == nil && (response.StatusCode != http.StatusOK || n != int64(size)) {
			err = fmt.Errorf("HTTP status %d with %d bytes, want 200 with %d", response.StatusCode, n, size)
		}
		return err
	}
	if err := download(new(patternChecker)); err != nil {
		return nil, err
	}
	// The wrapper hides io.Discard's ReadFrom, which has a buffer of its own.
	return c.measureAnswered(size, &worker{op: func() error { return download(struct{ io.Writer }{io.Discard}) }})
}

func serveFile(s *Server, ln net.Listener) error {
	file, err := os.CreateTemp("", "rnet-bench-")
	if err != nil {
		return errors.Join(err, ln.Close())
	}
	defer func() { _ = file.Close() }()
	// Without a name the file cannot outlive a killed server.
	removed := os.Remove(file.Name())
	if _, err := file.Write(pattern(s.n)); err != nil || removed != nil {
		return errors.Join(err, removed, ln.Close())
	}
	path := fmt.Sprintf("/proc/self/fd/%d", file.Fd())
	return http.Serve(ln, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, path) }))
}

// A patternChecker takes writes of up to minSinkBuffer that continue the pattern.
type patternChecker struct{ total int64 }

func (c *patternChecker) Write(p []byte) (int, error) {
	if err := checkPattern(p, c.total); err != nil {
		return 0, err
	}
	c.total += int64(len(p))
	return len(p), nil
}
