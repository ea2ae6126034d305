package selftest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
)

// A session is one check's connections to the server.
type session struct {
	ctx    context.Context
	target perf.Target
	cfg    *Config
	conns  []rnet.Conn
}

var checks = []struct {
	name string
	run  func(*session) error
}{
	{"message sizes", on(perf.Request{Op: perf.OpMirror}, messageSizes)},
	{"half-close", on(checkedSink, halfClose)},
	{"read deadline", on(perf.Request{Op: perf.OpMirror}, readDeadline)},
	{"write deadline", on(perf.Request{Op: perf.OpMirror}, writeDeadline)},
	{"close frees a read", on(perf.Request{Op: perf.OpMirror}, closeFreesRead)},
	{"reset", on(perf.Request{Op: perf.OpReset}, reset)},
	{"hashed transfer", (*session).hashedTransfer},
	{"many connections", (*session).manyConnections},
}

var checkedSink = perf.Request{Op: perf.OpSink, Check: true}

// on makes a check that needs one connection, opened with req.
func on(req perf.Request, check func(rnet.Conn) error) func(*session) error {
	return func(s *session) error {
		conn, err := s.open(req)
		if err != nil {
			return err
		}
		return check(conn)
	}
}

func runCheck(ctx context.Context, target perf.Target, cfg *Config, check func(*session) error) error {
	ctx, cancel := context.WithTimeout(ctx, 2*perf.Patience)
	defer cancel()
	s := &session{ctx: ctx, target: target, cfg: cfg}
	err := check(s)
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	return err
}

func (s *session) open(req perf.Request) (rnet.Conn, error) {
	conn, _, err := s.target.Open(s.ctx, req)
	if err != nil {
		return nil, err
	}
	s.conns = append(s.conns, conn)
	context.AfterFunc(s.ctx, func() { endpoint.Reset(conn) })
	return conn, nil
}

// roundTrip has a mirror return the next n bytes of the pattern.
func roundTrip(conn rnet.Conn, pattern *perf.Pattern, n int) error {
	sent, got := pattern.Next(n), make([]byte, n)
	written := make(chan error, 1)
	go func() { _, err := conn.Write(sent); written <- err }()
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("a message of %d bytes came back changed", n)
	}
	return <-written
}

func expectEOF(conn rnet.Conn) error {
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		return unexpected(fmt.Sprintf("a read at the end, of %d bytes,", n), err, "EOF")
	}
	return nil
}

func unexpected(call string, got error, want string) error {
	if got == nil {
		return fmt.Errorf("%s succeeded, and should give %s", call, want)
	}
	return fmt.Errorf("%s should give %s: %w", call, want, got)
}

// messageSizes passes the limits of inline data, packets and segments.
func messageSizes(conn rnet.Conn) (err error) {
	var pattern perf.Pattern
	for size := 2; size <= 128<<10; size *= 2 {
		for n := size - 1; n <= size+1 && err == nil; n++ {
			err = roundTrip(conn, &pattern, n)
		}
	}
	return err
}

func halfClose(conn rnet.Conn) error {
	const size = 100_000
	if _, err := conn.Write(new(perf.Pattern).Next(size)); err != nil {
		return err
	}
	if err := perf.FinishSink(conn, size); err != nil {
		return err
	}
	if _, err := conn.Write([]byte{0}); err == nil {
		return unexpected("a write after CloseWrite", nil, "an error")
	}
	return expectEOF(conn)
}

func readDeadline(conn rnet.Conn) error {
	_ = conn.SetReadDeadline(time.Now().Add(20 * time.Millisecond))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		return unexpected("an idle read", err, "a timeout")
	}
	_ = conn.SetReadDeadline(time.Time{})
	return roundTrip(conn, new(perf.Pattern), 1000)
}

// writeDeadline writes without reading until the deadline. Exactly the bytes
// that Write accepted must then come back.
func writeDeadline(conn rnet.Conn) (err error) {
	var pattern perf.Pattern
	sent, accepted := sha256.New(), int64(0)
	_ = conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	for err == nil {
		var n int
		message := pattern.Next(64 << 10)
		n, err = conn.Write(message)
		sent.Write(message[:n])
		accepted += int64(n)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return unexpected("a write that nobody reads", err, "a timeout")
	}
	_ = conn.SetWriteDeadline(time.Time{})
	got := sha256.New()
	if _, err := io.CopyN(got, conn, accepted); err != nil {
		return err
	}
	if err := cmp.Or(sameHash(sent.Sum(nil), got.Sum(nil)), conn.CloseWrite()); err != nil {
		return err
	}
	return expectEOF(conn)
}

func closeFreesRead(conn rnet.Conn) error {
	defer time.AfterFunc(20*time.Millisecond, func() { _ = conn.Close() }).Stop()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		return unexpected("a read that Close interrupts", err, "net.ErrClosed")
	}
	return nil
}

func reset(conn rnet.Conn) (err error) {
	if _, err = conn.Write([]byte{0}); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if !endpoint.IsReset(err) {
		return unexpected("a read from a peer that resets", err, "ECONNRESET")
	}
	return nil
}

// hashedTransfer streams both ways at once, through ReadFrom and WriteTo.
func (s *session) hashedTransfer() error {
	conn, err := s.open(perf.Request{Op: perf.OpMirror, Duration: perf.Patience})
	if err != nil {
		return err
	}
	sent, got := sha256.New(), sha256.New()
	written := make(chan error, 1)
	go func() {
		random := io.LimitReader(rand.NewChaCha8([32]byte{1}), int64(s.cfg.Bytes))
		_, err := conn.ReadFrom(io.TeeReader(random, sent))
		written <- cmp.Or(err, conn.CloseWrite())
	}()
	if _, err := conn.WriteTo(got); err != nil {
		return err
	}
	if err := <-written; err != nil {
		return err
	}
	return sameHash(sent.Sum(nil), got.Sum(nil))
}

func sameHash(sent, got []byte) error {
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("sent SHA-256 %x, received %x", sent, got)
	}
	return nil
}

// manyConnections has all of them busy at once, each with bytes of its own.
func (s *session) manyConnections() error {
	for i := range s.cfg.Conns {
		if _, err := s.open(perf.Request{Op: perf.OpMirror, Duration: perf.Patience}); err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
	}
	errs := make([]error, len(s.conns))
	var running sync.WaitGroup
	for i, conn := range s.conns {
		running.Go(func() {
			var pattern perf.Pattern
			pattern.Next(i)
			errs[i] = roundTrip(conn, &pattern, 40_000)
		})
	}
	running.Wait()
	return cmp.Or(errs...)
}
