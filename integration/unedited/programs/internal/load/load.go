// Package load is what the clients share: their command line, their loop and their payloads.
package load

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Patience bounds a wait for something that must happen.
const Patience = time.Minute

// A Job is a workload that is ready to run.
type Job struct {
	Workers int
	// Step does Batch operations, each with Size bytes of payload, and verifies them.
	// Steps are numbered from 0, across the workers.
	Step        func(ctx context.Context, n uint64) error
	Batch, Size uint64
}

// A Workload connects to the servers, and waits until they can do its work.
type Workload func(ctx context.Context, addresses []string) (Job, error)

// Main runs "[-ops N] [-for TIME] WORKLOAD ADDRESS..." and prints the result as JSON.
func Main(workloads map[string]Workload) {
	ops := flag.Uint64("ops", 1, "the fewest operations")
	length := flag.Duration("for", 0, "the shortest time")
	flag.Parse()
	workload, known := workloads[flag.Arg(0)]
	if !known {
		log.Fatalf("no workload %q", flag.Arg(0))
	}
	ctx, cancel := context.WithTimeout(context.Background(), *length+2*Patience)
	defer cancel()
	job, err := workload(ctx, flag.Args()[1:])
	if err != nil {
		log.Fatal(err)
	}

	var steps atomic.Uint64
	workers, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for range job.Workers {
		workers.Go(func() error {
			for steps.Load()*job.Batch < *ops || time.Since(start) < *length {
				if err := job.Step(ctx, steps.Add(1)-1); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := workers.Wait(); err != nil {
		log.Fatal(err)
	}
	done := steps.Load() * job.Batch
	result := map[string]uint64{"Ops": done, "Payload": done * job.Size, "Elapsed": uint64(time.Since(start))}
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}

// Await repeats a step of setting up until it succeeds: a cluster takes time to form.
func Await(what string, try func() error) error {
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		err := try()
		if err == nil {
			return nil
		}
		if time.Since(start) > Patience {
			return fmt.Errorf("%s: %w", what, err)
		}
	}
}

const numberSize, maxMessage = 8, 64 << 10

// noise keeps messages from being compressed.
var noise = func() []byte {
	noise := make([]byte, 2*maxMessage)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	return noise
}()

func body(n uint64, size int) []byte { return noise[n%maxMessage:][:size-numberSize] }

// Message returns the nth message, of 8 bytes to 64 KiB.
func Message(n uint64, size int) []byte {
	return append(binary.BigEndian.AppendUint64(make([]byte, 0, size), n), body(n, size)...)
}

// Check returns an error unless got is the nth message.
func Check(got []byte, n uint64, size int) error {
	if len(got) != size {
		return fmt.Errorf("message %d has %d bytes, not %d", n, len(got), size)
	}
	if number := binary.BigEndian.Uint64(got); number != n {
		return fmt.Errorf("got message %d in place of %d", number, n)
	}
	if !bytes.Equal(got[numberSize:], body(n, size)) {
		return fmt.Errorf("message %d is damaged", n)
	}
	return nil
}
