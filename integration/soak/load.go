package main

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Payloads are from one byte to 1<<maxSizeBits, about as many in each octave.
const maxSizeBits = 19

// A job is one kind of operation. Each of its workers gets an equal share of
// the rate.
type job struct {
	name    string
	workers int
	// echo returns what the server sent back.
	echo func(ctx context.Context, payload []byte) ([]byte, error)
}

// A load runs jobs until it is stopped. Every worker does at least one operation.
type load struct {
	// pause is read-locked during each operation.
	pause sync.RWMutex
	// running ends at the first failure, or at stop.
	running context.Context

	jobs    []job
	counts  []atomic.Int64
	bytes   atomic.Int64
	noise   []byte
	cancel  context.CancelFunc
	workers *errgroup.Group
}

func startLoad(jobs []job, rate int) *load {
	ctx, cancel := context.WithCancel(context.Background())
	l := &load{jobs: jobs, counts: make([]atomic.Int64, len(jobs)), cancel: cancel}
	l.workers, l.running = errgroup.WithContext(ctx)
	l.noise = make([]byte, 2<<maxSizeBits)
	_, _ = rand.NewChaCha8([32]byte{}).Read(l.noise)
	workers := 0
	for _, j := range jobs {
		workers += j.workers
	}
	for i, j := range jobs {
		for range j.workers {
			l.workers.Go(func() error { return l.work(i, time.Duration(workers)*time.Second/time.Duration(rate)) })
		}
	}
	return l
}

func (l *load) work(job int, period time.Duration) error {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		if err := l.operate(job); err != nil {
			return fmt.Errorf("%s: %w", l.jobs[job].name, err)
		}
		select {
		case <-l.running.Done():
			return nil
		case <-ticker.C:
		}
	}
}

func (l *load) operate(job int) error {
	l.pause.RLock()
	defer l.pause.RUnlock()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	payload := l.noise[rand.IntN(1<<maxSizeBits):][:1+rand.IntN(1<<rand.IntN(maxSizeBits+1))]
	reply, err := l.jobs[job].echo(ctx, payload)
	if err != nil {
		return err
	}
	if !bytes.Equal(payload, reply) {
		return fmt.Errorf("sent %d bytes, and the %d that came back differ", len(payload), len(reply))
	}
	l.counts[job].Add(1)
	l.bytes.Add(int64(len(payload)))
	return nil
}

// stop lets the operations under way finish, and returns the first failure.
func (l *load) stop() error {
	l.cancel()
	return l.workers.Wait()
}

func (l *load) String() string {
	var text strings.Builder
	for i, j := range l.jobs {
		fmt.Fprintf(&text, "%d %s, ", l.counts[i].Load(), j.name)
	}
	return fmt.Sprintf("%s%d MiB checked", &text, l.bytes.Load()/mib)
}
