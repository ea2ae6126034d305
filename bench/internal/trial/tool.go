package trial

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"strings"
	"time"

	"github.com/rsock-go/rnet/bench/internal/program"
	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/bench/internal/tool"
	"github.com/rsock-go/rnet/bench/internal/work"
)

const (
	minToolCount = 5 // perftest's minimum
	maxToolCount = 20_000_000
	// maxToolRuns bounds the search for a count that lasts long enough.
	maxToolRuns = 4
	// toolPatience is how long a tool's server may take to listen.
	toolPatience = 20 * time.Second
	// The tools cannot report a port, so they get a random one below the
	// ephemeral range.
	firstToolPort, toolPorts = 20000, 10000
)

func jobOf(w work.Workload, ip string) tool.Job {
	return tool.Job{RoundTrip: w.Headline == stats.TimePerOp, Size: w.Size, IP: ip}
}

func toolCommand(argv []string) (*exec.Cmd, error) { return program.Command(argv[0], argv[1:]...) }

// measureTool turns a time into the count that the tools want, by trying.
func measureTool(spec Spec, w work.Workload, t tool.Tool, server *peer) (result Result, err error) {
	job := jobOf(w, spec.request().IP)
	if job.Count = spec.ToolCount; job.Count == 0 {
		job.Count = max(min(200, (1<<20)/job.Size), minToolCount)
	}
	for range maxToolRuns {
		if result.Figures, err = runTool(t, job, server); err != nil {
			return result, err
		}
		rate, _ := result.Figures.Get(stats.Rate)
		result.ToolCount = int(max(min(rate*spec.Time.Seconds(), maxToolCount), minToolCount))
		if result.ToolCount <= 2*job.Count {
			break
		}
		job.Count = result.ToolCount
	}
	return result, nil
}

// runTool tries the client until it connects, since neither tool says when its
// server is listening.
func runTool(t tool.Tool, job tool.Job, server *peer) (stats.Figures, error) {
	r, err := call(server, command{ToolCount: job.Count})
	if err != nil {
		return nil, err
	}
	job.Port = r.ToolPort
	for deadline := time.Now().Add(toolPatience); ; {
		time.Sleep(100 * time.Millisecond)
		cmd, err := toolCommand(t.Client(job))
		if err != nil {
			return nil, err
		}
		output, failure := cmd.CombinedOutput()
		figures, err := t.Parse(job, string(output))
		if err == nil {
			return figures, nil
		}
		answer, lost := server.Ask(work.AskFault)
		if failure == nil || lost != nil || answer.Fault != "" || time.Now().After(deadline) {
			return nil, errors.Join(err, failure)
		}
	}
}

// A toolServer runs the server half of an outside tool, once for each job.
type toolServer struct {
	tool   tool.Tool
	job    tool.Job
	cmd    *exec.Cmd
	output bytes.Buffer // read only after exited is closed
	exited chan struct{}
}

func (s *toolServer) restart(count int) (port int, err error) {
	if count < minToolCount || count > maxToolCount {
		return 0, fmt.Errorf("count %d is outside %d to %d", count, minToolCount, maxToolCount)
	}
	s.stop()
	s.job.Count, s.job.Port = count, firstToolPort+rand.IntN(toolPorts)
	cmd, err := toolCommand(s.tool.Server(s.job))
	if err != nil {
		return 0, err
	}
	s.output.Reset()
	cmd.Stdout, cmd.Stderr = &s.output, &s.output
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	exited := make(chan struct{})
	s.cmd, s.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return s.job.Port, nil
}

// fault is empty while the tool runs.
func (s *toolServer) fault() string {
	select {
	case <-s.exited:
		return fmt.Sprintf("%v: %s", s.cmd.ProcessState, strings.Join(strings.Fields(s.output.String()), " "))
	default:
		return ""
	}
}

func (s *toolServer) stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill()
		<-s.exited
	}
}
