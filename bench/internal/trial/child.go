// Package trial runs one round of one workload on one contender, in fresh
// processes that are this same executable.
//
// The caller starts a client, and the client starts its servers, or asks a
// [Daemon] on another host to. Each talks to its parent in lines of JSON on
// standard input and output, and ends when its input does.
package trial

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

const (
	roleVariable = "RNET_BENCH_ROLE"
	// The profile's path is not in a request, which may come from another host.
	profileVariable = "RNET_BENCH_PROFILE"
	limitVariable   = "RNET_BENCH_LIMIT"
)

// RunIfChild plays this process's part in a trial and exits, if it has one.
// Call it first in main.
func RunIfChild() {
	role := os.Getenv(roleVariable)
	if role == "" {
		return
	}
	// Every reader that blocks in rsockets takes a thread.
	debug.SetMaxThreads(1 << 20)
	if err := play(role, child.Parent()); err != nil && !errors.Is(err, io.EOF) {
		fmt.Fprintf(os.Stderr, "bench %s: %v\n", role, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func play(role string, parent *child.Channel) error {
	if err := enterLimit(); err != nil {
		return err
	}
	if path := os.Getenv(profileVariable); path != "" {
		file, err := os.Create(path)
		if err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	switch role {
	case "client":
		return playClient(parent)
	case "server":
		return playServer(parent)
	case "member":
		return work.PlayMember(parent)
	case "hog":
		return playHog(parent)
	}
	return fmt.Errorf("unknown %s", roleVariable)
}

func startChild(role, profile string, oneProc bool, limit confine.Limit) (*child.Process, error) {
	cmd := child.Command(roleVariable+"="+role, profileVariable+"="+profile)
	if oneProc {
		cmd.Env = append(cmd.Env, "GOMAXPROCS=1")
	}
	if !limit.IsZero() {
		text, err := json.Marshal(limit)
		if err != nil {
			return nil, err
		}
		cmd.Env = append(cmd.Env, limitVariable+"="+string(text))
	}
	return child.Start(cmd)
}

func startMember() (*child.Process, error) { return startChild("member", "", false, confine.Limit{}) }

// startHog returns once every core is busy. The hog is a process of its own so
// that its CPU time is charged to neither end.
func startHog() (*child.Process, error) {
	hog, err := startChild("hog", "", false, confine.Limit{})
	if err != nil {
		return nil, err
	}
	if _, err := child.Receive[struct{}](hog.Channel); err != nil {
		return nil, errors.Join(err, hog.Close())
	}
	return hog, nil
}

func playHog(parent *child.Channel) error {
	runtime.GOMAXPROCS(runtime.NumCPU() + 1)
	for range runtime.NumCPU() {
		go func() {
			for n := 0; ; n++ { //nolint:staticcheck // spinning is the job
			}
		}()
	}
	if err := child.Send(parent, struct{}{}); err != nil {
		return err
	}
	_, err := child.Receive[struct{}](parent)
	return err
}
