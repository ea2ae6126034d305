package trial

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

const loopback = "127.0.0.1"

// A Spec describes a trial.
type Spec struct {
	Workload, Contender string
	IP                  string // the servers' address; empty means loopback
	Daemon              string // IP:port of the host that runs the servers; empty means this one
	Time                time.Duration
	Timeout             time.Duration
	Profile             string        // the start of the CPU profiles' paths; empty means none
	ToolCount           int           // from the last Result, to save calibrating again
	Command             string        // the path of the rnet command, for a workload that runs it
	ServerLimit         confine.Limit // set by Run, for the client
}

// A Result has figures or a problem.
type Result struct {
	Problem
	Figures   stats.Figures
	Chosen    map[string]int // connections by transport, for a contender that chooses
	ToolCount int
}

func (s Spec) request() request {
	return request{Workload: s.Workload, Contender: s.Contender, IP: cmp.Or(s.IP, loopback), Time: s.Time}
}

func (s Spec) profile(role string) string {
	if s.Profile == "" {
		return ""
	}
	return s.Profile + "." + role + ".prof"
}

// Run runs a trial and waits for its processes.
func Run(spec Spec) Result { return resultOf(run(spec)) }

func resultOf(result Result, err error) Result {
	if err != nil {
		return Result{Problem: problemOf(err)}
	}
	return result
}

func run(spec Spec) (Result, error) {
	w, c, err := spec.request().find()
	if err != nil {
		return Result{}, err
	}
	if err := checkFit(w, c, spec.Daemon != ""); err != nil {
		return Result{}, err
	}
	if c.Reach == contender.RDMAAddress && spec.IP == "" {
		return Result{}, skipError("needs -addr with the IP address of an RDMA device")
	}
	if w.Placement == work.OwnQuotas {
		defer holdSignals()()
	}
	limits, err := limitsFor(w.Placement)
	if err != nil {
		return Result{}, errors.Join(err, limits.release())
	}
	spec.ServerLimit = limits.server
	spec.ServerLimit.Descriptors = w.Ulimit
	result, err := runClient(spec, w, limits.client)
	return result, errors.Join(err, limits.release())
}

func runClient(spec Spec, w work.Workload, limit confine.Limit) (Result, error) {
	client, err := startChild("client", spec.profile("client"), w.OneProc, limit)
	if err != nil {
		return Result{}, err
	}
	watchdog := time.AfterFunc(spec.Timeout, client.Kill)
	var result Result
	if err = child.Send(client.Channel, spec); err == nil {
		result, err = child.Receive[Result](client.Channel)
	}
	timedOut := !watchdog.Stop()
	exit := client.Close()
	if timedOut {
		return Result{}, fmt.Errorf("no result within %v (see -timeout)", spec.Timeout)
	}
	if err := cmp.Or(exit, err); err != nil {
		return Result{}, fmt.Errorf("client process: %w", err)
	}
	return result, nil
}
