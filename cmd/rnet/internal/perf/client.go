package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/internal/leaf/histogram"
	"github.com/rsock-go/rnet/internal/leaf/usage"
)

// A Mode is what a trial measures.
type Mode string

// The modes.
const (
	// Throughput and Rate both stream writes. They differ in their usual size.
	Throughput Mode = "throughput"
	Rate       Mode = "rate"
	// Latency times round trips, one at a time on each connection.
	Latency Mode = "latency"
)

// A Trial is one measurement, against all its targets at once.
type Trial struct {
	Targets []Target
	Mode    Mode
	Size    int
	// Parallel is the count of connections to each target. Zero means one.
	Parallel int
	Duration time.Duration
	// Reverse has the servers send. Check verifies every byte.
	Reverse, Check bool
	// Progress, if set, is called every Interval.
	Progress func(Progress)
	Interval time.Duration
}

// Progress is the rate since the previous call.
type Progress struct {
	Elapsed                          time.Duration
	BitsPerSecond, MessagesPerSecond float64
}

// A flow is one connection of a trial.
type flow struct {
	target string
	conn   rnet.Conn
	req    Request
	// before is what conn had done when the clock started.
	before rnet.ConnStats
	bytes  atomic.Int64
	trips  *histogram.Of[uint64]
	ended  time.Time
}

// Run measures. Connecting is not timed, and delivering the last byte is.
func (t Trial) Run(ctx context.Context) (Result, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	op, run := OpSink, (*flow).send
	if t.Mode == Latency {
		op, run = OpEcho, (*flow).pingPong
	} else if t.Reverse {
		op, run = OpSource, (*flow).receive
	}

	var flows []*flow
	for _, target := range t.Targets {
		for range max(t.Parallel, 1) {
			req := Request{Op: op, Check: t.Check, Start: rand.Uint32(), Size: uint32(t.Size), Duration: t.Duration}
			conn, _, err := target.Open(ctx, req)
			if err != nil {
				return Result{}, err
			}
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { endpoint.Reset(conn) })()
			flows = append(flows, &flow{target: target.Name, conn: conn, req: req})
		}
	}
	patternBytes()
	for _, f := range flows {
		f.before, _ = rnet.StatsOf(f.conn)
	}

	var timeUp atomic.Bool
	var running sync.WaitGroup
	start, startCPU := time.Now(), usage.CPU()
	defer time.AfterFunc(t.Duration, func() { timeUp.Store(true) }).Stop()
	for _, f := range flows {
		running.Go(func() {
			if err := run(f, &timeUp); err != nil {
				fail(fmt.Errorf("%s: %w", f.target, err))
			}
			f.ended = time.Now()
		})
	}
	t.watch(flows, start, &running)
	if err := context.Cause(ctx); err != nil {
		return Result{}, err
	}
	result := t.result(flows, start, usage.CPU()-startCPU)
	for _, f := range flows {
		running.Go(func() { awaitRelease(f.conn) })
	}
	running.Wait()
	return result, nil
}

// watch reports progress until the flows have ended.
func (t Trial) watch(flows []*flow, start time.Time, running *sync.WaitGroup) {
	if t.Progress == nil || t.Interval <= 0 {
		running.Wait()
		return
	}
	done := make(chan struct{})
	go func() { running.Wait(); close(done) }()
	ticker := time.NewTicker(t.Interval)
	defer ticker.Stop()
	for last, before := start, int64(0); ; {
		select {
		case <-done:
			return
		case <-ticker.C:
		}
		now, total := time.Now(), int64(0)
		for _, f := range flows {
			total += f.bytes.Load()
		}
		perSecond := float64(total-before) / max(now.Sub(last), 1).Seconds()
		t.Progress(Progress{now.Sub(start), perSecond * 8, perSecond / float64(t.Size)})
		last, before = now, total
	}
}

func (f *flow) send(timeUp *atomic.Bool) error {
	for next := f.req.messages(); ; {
		n, err := f.conn.Write(next())
		if err != nil {
			return err
		}
		if sent := f.bytes.Add(int64(n)); timeUp.Load() {
			return FinishSink(f.conn, sent)
		}
	}
}

func (f *flow) receive(timeUp *atomic.Bool) error {
	verify, askedToStop := f.req.verifier(), false
	err := endpoint.ReadEach(f.conn, make([]byte, readSize), func(got []byte) error {
		f.bytes.Add(int64(len(got)))
		if !askedToStop && timeUp.Load() {
			askedToStop = true
			return cmp.Or(verify(got), f.conn.CloseWrite())
		}
		return verify(got)
	})
	if err == nil && !askedToStop {
		return errors.New("the server stopped sending early")
	}
	return err
}

func (f *flow) pingPong(timeUp *atomic.Bool) error {
	f.trips = new(histogram.Of[uint64])
	next, verify, buf := f.req.messages(), f.req.verifier(), make([]byte, f.req.Size)
	for {
		message, sent := next(), time.Now()
		if _, err := f.conn.Write(message); err != nil {
			return err
		}
		if _, err := io.ReadFull(f.conn, buf); err != nil {
			return err
		}
		f.trips.Add(time.Since(sent))
		f.bytes.Add(int64(len(buf)))
		if err := verify(buf); err != nil || timeUp.Load() {
			return err
		}
	}
}
