package trial

import (
	"cmp"
	"errors"
	"time"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/program"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/ibv"
)

// A request is a server's first message. It holds names, and no command or path.
type request struct {
	Workload, Contender string
	IP                  string
	Time                time.Duration
}

func (r request) find() (work.Workload, contender.Contender, error) {
	w, unknownWorkload := work.Find(r.Workload)
	c, unknownContender := contender.Find(r.Contender)
	return w, c, cmp.Or(unknownWorkload, unknownContender)
}

// A command is every later message: a question, or the number of operations for
// which to start the outside tool's server.
type command struct {
	Question  work.Question `json:",omitzero"`
	ToolCount int           `json:",omitzero"`
}

type reply struct {
	Problem
	Address  string      `json:",omitzero"`
	ToolPort int         `json:",omitzero"`
	Answer   work.Answer `json:",omitzero"`
}

func withProblem(r reply, err error) reply {
	r.Problem = problemOf(err)
	return r
}

// A Problem is an error on its way between processes. Its texts may come from
// another host.
type Problem struct {
	// Skipped says why the contender cannot run the workload here.
	Skipped string `json:",omitzero"`
	// Failed says what went wrong when it should have.
	Failed string `json:",omitzero"`
}

// A skipError is a reason not to run, as opposed to a failure.
type skipError string

func (e skipError) Error() string { return string(e) }

func problemOf(err error) Problem {
	switch _, skip := errors.AsType[skipError](err); {
	case err == nil:
		return Problem{}
	case skip, errors.Is(err, ibv.ErrUnavailable), errors.Is(err, contender.ErrUnavailable), errors.Is(err, confine.ErrUnavailable),
		errors.Is(err, program.ErrAbsent):
		return Problem{Skipped: err.Error()}
	}
	return Problem{Failed: err.Error()}
}

func (p Problem) err() error {
	switch {
	case p.Skipped != "":
		return skipError(p.Skipped)
	case p.Failed != "":
		return errors.New(p.Failed)
	}
	return nil
}

func usesTool(w work.Workload, c contender.Contender) bool { return c.Tool != nil && w.Size > 0 }

// checkFit says why a contender cannot run a workload, if it cannot.
func checkFit(w work.Workload, c contender.Contender, remote bool) error {
	switch {
	case remote && (c.Reach == contender.SameHost || c.Reach == contender.Simulated):
		return skipError("works within one host only")
	case w.OneHost && (remote || c.Reach == contender.Simulated):
		return skipError("needs separate processes on one host")
	case c.Reach == contender.Simulated && !w.IgnoresPayload:
		return skipError("moves no payload, so runs only rtt, write and lend")
	case w.Proxied && c.Proxy.Network == "":
		return skipError("runs only on tcp, auto and shm")
	case usesTool(w, c) || c.Ability >= w.Needs:
		return nil
	case c.Ability == contender.None:
		return skipError("runs only rtt-SIZE and write-SIZE")
	case c.Ability == contender.OneStream:
		return skipError("is a single stream")
	}
	return skipError("has no deadlines")
}
