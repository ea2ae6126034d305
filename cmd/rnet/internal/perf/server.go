package perf

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

// The limits of a server.
const (
	DefaultMaxConns    = 1024
	DefaultMaxDuration = 10 * time.Minute

	maxBufferMemory = 256 << 20
	readSize        = 128 << 10
)

// A Server answers tests. The zero value works.
type Server struct {
	MaxConns    int
	MaxDuration time.Duration
	// Sides open the side listeners, each when a client first asks for it.
	Sides map[Side]func() (net.Listener, error)
	// Description is the reply to OpDescribe.
	Description []byte
	Log         *slog.Logger

	conns, memory atomic.Int64
	running       sync.WaitGroup

	mu        sync.Mutex
	sidePorts map[Side]uint16
}

// Serve answers on ln until ctx ends, then resets the tests that still run.
func (s *Server) Serve(ctx context.Context, ln net.Listener) error {
	s.Log = cmp.Or(s.Log, slog.New(slog.DiscardHandler))
	s.sidePorts = map[Side]uint16{}
	ctx, cancel := context.WithCancel(ctx)
	defer s.running.Wait()
	defer cancel()
	return s.accept(ctx, ln)
}

// Start serves in the background until stop is called.
func (s *Server) Start(ctx context.Context, ln net.Listener) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(ctx, ln) }) // a dead listener fails its clients
	return func() { cancel(); serving.Wait() }
}

func (s *Server) accept(ctx context.Context, ln net.Listener) error {
	return endpoint.Accept(ctx, ln, s.Log, func(conn rnet.Conn) {
		log := s.Log.With("peer", conn.RemoteAddr().String(), "transport", rnet.TransportOf(conn).String())
		if limit := cmp.Or(s.MaxConns, DefaultMaxConns); s.conns.Add(1) > int64(limit) {
			s.conns.Add(-1)
			endpoint.Reset(conn)
			log.Warn("refused: too many connections", "limit", limit)
			return
		}
		s.running.Go(func() {
			defer conn.Close()
			defer s.conns.Add(-1) // first, so that a client that has read EOF finds room
			defer context.AfterFunc(ctx, func() { endpoint.Reset(conn) })()
			if err := s.answer(ctx, conn); err == nil {
				log.Debug("test ended")
			} else if ctx.Err() == nil {
				log.Warn("test failed", "error", err.Error())
			}
		})
	})
}

func (s *Server) answer(ctx context.Context, conn rnet.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(requestTimeout))
	req, err := readRequest(conn)
	if errors.Is(err, io.EOF) || endpoint.IsReset(err) {
		return nil // a probe, such as doctor's
	} else if err != nil {
		return writeReply(conn, nil, err)
	}
	switch req.Op {
	case OpDescribe:
		return writeReply(conn, s.Description, nil)
	case OpSide:
		port, err := s.openSide(ctx, req.Side)
		return writeReply(conn, binary.BigEndian.AppendUint16(nil, port), err)
	}

	test, known := tests[req.Op]
	limit := cmp.Or(s.MaxDuration, DefaultMaxDuration)
	switch {
	case !known:
		return writeReply(conn, nil, fmt.Errorf("operation %d is unknown", req.Op))
	case req.Size > MaxSize, req.Size == 0 && (req.Op == OpEcho || req.Op == OpSource):
		return writeReply(conn, nil, fmt.Errorf("a size of %d is outside 1 to %d", req.Size, MaxSize))
	case req.Duration < 0 || req.Duration > limit:
		return writeReply(conn, nil, fmt.Errorf("a duration of %v is outside the limit of %v", req.Duration, limit))
	}
	size := int64(readSize)
	if req.Op == OpEcho {
		size = int64(req.Size)
	}
	defer s.memory.Add(-size)
	if s.memory.Add(size) > maxBufferMemory {
		return writeReply(conn, nil, fmt.Errorf("all tests together may hold %d MiB of buffers", maxBufferMemory>>20))
	}
	_ = conn.SetDeadline(time.Now().Add(req.Duration).Add(Patience))
	if err := writeReply(conn, nil, nil); err != nil {
		return err
	}
	return test(conn, req, make([]byte, size))
}

func (s *Server) openSide(ctx context.Context, side Side) (uint16, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if port, open := s.sidePorts[side]; open {
		return port, nil
	}
	listen, offered := s.Sides[side]
	if !offered {
		return 0, errors.New("this server does not offer that test")
	}
	ln, err := listen()
	if err != nil {
		return 0, err
	}
	s.Log.Info("opened a side port", "address", ln.Addr().String())
	s.sidePorts[side] = endpoint.AddrPort(ln.Addr()).Port()
	s.running.Go(func() {
		if err := s.accept(ctx, ln); err != nil {
			s.Log.Warn("a side port failed", "error", err.Error())
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sidePorts, side)
	})
	return s.sidePorts[side], nil
}

var tests = map[Op]func(conn rnet.Conn, req Request, buf []byte) error{
	OpEcho: echo, OpSink: sink, OpSource: source, OpMirror: mirror, OpReset: reset,
}

func echo(conn rnet.Conn, _ Request, buf []byte) error {
	for {
		if _, err := io.ReadFull(conn, buf); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := conn.Write(buf); err != nil {
			return err
		}
	}
}

// sink reads on past a wrong byte, since closing early would lose the reply.
func sink(conn rnet.Conn, req Request, buf []byte) error {
	var count int64
	var wrong error
	verify := req.verifier()
	err := endpoint.ReadEach(conn, buf, func(got []byte) error {
		if count += int64(len(got)); wrong == nil {
			wrong = verify(got)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return writeReply(conn, strconv.AppendInt(nil, count, 10), wrong)
}

func source(conn rnet.Conn, req Request, buf []byte) error {
	var stopped atomic.Bool
	var watching sync.WaitGroup
	watching.Go(func() {
		_, _ = conn.Read(buf)
		stopped.Store(true)
	})
	defer watching.Wait()
	for next := req.messages(); ; {
		if _, err := conn.Write(next()); err != nil {
			endpoint.Reset(conn)
			return err
		}
		if stopped.Load() {
			return nil
		}
	}
}

func mirror(conn rnet.Conn, _ Request, buf []byte) error {
	return endpoint.ReadEach(conn, buf, func(got []byte) error {
		_, err := conn.Write(got)
		return err
	})
}

func reset(conn rnet.Conn, _ Request, buf []byte) error {
	_, err := conn.Read(buf)
	endpoint.Reset(conn)
	return err
}
