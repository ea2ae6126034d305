package conns

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxLooks bounds the processes that are looked at together, so that silent ones
	// share their wait. Each look holds up to lookDescriptors.
	maxLooks, lookDescriptors = 256, 8
	// kernelPatience bounds a look beyond the waits for answers. Reading a process's
	// files in /proc can wait for a lock that it holds.
	kernelPatience = 10 * time.Second
)

var errStuck = errors.New("its files in /proc do not answer")

// Check says why the scanner cannot work, or cannot find a process that is chosen by id.
// It returns the chosen names that no process has yet.
func (s *Scanner) Check() (absent []string, err error) {
	if _, err := os.Stat("/proc/self/fd"); err != nil {
		return nil, fmt.Errorf("this needs /proc, mounted for this PID namespace: %w", err)
	}
	pids, err := listPIDs()
	if err != nil {
		return nil, err
	}
	for _, wanted := range s.Processes {
		if pid, notID := strconv.Atoi(wanted); notID != nil {
			absent = append(absent, wanted)
		} else if !slices.Contains(pids, pid) {
			return nil, fmt.Errorf("there is no process %d", pid)
		}
	}
	for _, pid := range pids {
		if len(absent) == 0 {
			break
		} else if p, err := openProcess(pid); err == nil {
			absent = slices.DeleteFunc(absent, p.is)
			p.close()
		}
	}
	return absent, nil
}

func listPIDs() (pids []int, err error) {
	proc, err := os.Open("/proc")
	if err != nil {
		return nil, err
	}
	defer proc.Close()
	names, err := proc.Readdirnames(0)
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// Scan looks at each process that is chosen, and that the kernel lets it see.
func (s *Scanner) Scan(ctx context.Context) (*Report, error) {
	report := &Report{Time: time.Now(), Conns: []Conn{}, Incomplete: []Gap{}}
	pids, err := listPIDs()
	if err != nil {
		return nil, err
	}
	var (
		tables  socketTables
		mu      sync.Mutex
		looking sync.WaitGroup
		places  = make(chan struct{}, lookPlaces())
	)
	for _, pid := range pids {
		if places <- struct{}{}; ctx.Err() != nil {
			break
		}
		looking.Go(func() {
			defer func() { <-places }()
			found := s.lookInTime(ctx, pid, &tables)
			found.conns = slices.DeleteFunc(found.conns, func(c Conn) bool { return !s.choosesConn(&c) })
			mu.Lock()
			defer mu.Unlock()
			report.Conns, report.Incomplete = append(report.Conns, found.conns...), append(report.Incomplete, found.gaps...)
		})
	}
	looking.Wait()
	report.sort()
	return report, ctx.Err()
}

func lookPlaces() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	const forTheRest = 2
	return max(int(min(limit.Cur/lookDescriptors, maxLooks+forTheRest))-forTheRest, 1)
}

// lookInTime leaves behind a look that the kernel holds up, and starts no second one.
func (s *Scanner) lookInTime(ctx context.Context, pid int, tables *socketTables) findings {
	p, err := openProcess(pid)
	if err != nil {
		return s.failure(Process{PID: pid}, err)
	}
	if p.exited || !s.choosesProcess(p.Process) {
		p.close()
		return findings{}
	}
	if _, busy := s.busy.LoadOrStore(pid, true); busy {
		p.close()
		return s.failure(p.Process, errStuck)
	}
	done := make(chan findings, 1)
	go func() {
		found := s.look(ctx, p, tables)
		p.close()
		s.busy.Delete(pid)
		done <- found
	}()
	select {
	case found := <-done:
		return found
	case <-time.After(maxBeacons*s.Patience + kernelPatience):
	case <-ctx.Done():
	}
	return s.failure(p.Process, errStuck)
}

// failure says nothing of a process that has gone, nor of another user's that was not asked for.
func (s *Scanner) failure(p Process, err error) (f findings) {
	denied := errors.Is(err, os.ErrPermission)
	switch {
	case isGone(err), denied && (len(s.Processes) == 0 || !s.choosesProcess(p)):
	case denied:
		f.note(p, errors.New("you may not see its descriptors: run as root"))
	default:
		f.note(p, err)
	}
	return f
}

func isGone(err error) bool { return errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH) }
