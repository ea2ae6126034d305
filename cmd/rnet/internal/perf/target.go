package perf

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

// slowReply is when a client says what it is waiting for.
const slowReply = time.Second

// A Target is a server, and the way to reach it.
type Target struct {
	Name string
	Dial func(context.Context) (rnet.Conn, error)

	replyTimeout time.Duration
	log          *slog.Logger
}

// TargetAt returns the server at an address. It gets as long to reply as to
// take the connection.
func TargetAt(a endpoint.Address, opts endpoint.Options) Target {
	dial := func(ctx context.Context) (rnet.Conn, error) { return opts.Dial(ctx, a) }
	return Target{a.String(), dial, opts.DialTimeout, opts.Log}
}

// Open starts a test, and returns its connection and the server's reply. A
// failure resets the connection, so that whoever has the port cannot take the
// request for a whole stream.
func (t Target) Open(ctx context.Context, req Request) (rnet.Conn, []byte, error) {
	conn, err := t.Dial(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer context.AfterFunc(ctx, func() { endpoint.Reset(conn) })()
	wait := cmp.Or(t.replyTimeout, requestTimeout)
	if t.log != nil {
		defer time.AfterFunc(slowReply, func() {
			t.log.Warn("connected, but no reply yet: is the server rnet perf or selftest with -listen?", "server", t.Name, "limit", wait.String())
		}).Stop()
	}
	reply, err := begin(conn, req, wait)
	if err != nil {
		endpoint.Reset(conn)
		return nil, nil, fmt.Errorf("%s: %w", t.Name, err)
	}
	return conn, reply, nil
}

// Ask makes a request whose reply is all there is to it.
func (t Target) Ask(ctx context.Context, req Request) ([]byte, error) {
	conn, reply, err := t.Open(ctx, req)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { endpoint.Reset(conn) })()
	awaitRelease(conn)
	return reply, nil
}

// awaitRelease waits until the server has let go of conn, so that conn does not count
// against the server's limits in the next test.
func awaitRelease(conn rnet.Conn) {
	_ = conn.CloseWrite()
	_, _ = conn.Read(make([]byte, 1)) // the test's outcome is known already
}

// SidePort has the server open a side listener.
func (t Target) SidePort(ctx context.Context, side Side) (uint16, error) {
	port, err := t.Ask(ctx, Request{Op: OpSide, Side: side})
	if err != nil {
		return 0, err
	}
	if len(port) != 2 {
		return 0, fmt.Errorf("the server gave %.20q for a port", port)
	}
	return binary.BigEndian.Uint16(port), nil
}
