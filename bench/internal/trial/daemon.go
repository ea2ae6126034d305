package trial

import (
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

// maxSessions leaves room for one trial's servers to end while the next one's start.
const maxSessions = 2 * work.MaxPeers

// A Daemon starts servers for a client on another host. It has no
// authentication: whoever reaches it can run its workloads.
type Daemon struct {
	// IP is the only address on which its servers listen.
	IP string
	// Workloads names all that it will run.
	Workloads []string
	// Timeout bounds the life of each server.
	Timeout time.Duration
}

// Serve returns when the listener has failed and the last server has ended.
func (d Daemon) Serve(ln net.Listener) error {
	var sessions sync.WaitGroup
	defer sessions.Wait()
	slots := make(chan struct{}, maxSessions)
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		select {
		case slots <- struct{}{}:
			sessions.Go(func() {
				hangUp(conn, d.session(conn))
				<-slots
			})
		default:
			hangUp(conn, fmt.Errorf("the daemon is at its limit of %d servers", maxSessions))
		}
	}
}

func hangUp(conn net.Conn, reason error) {
	if reason != nil {
		_ = child.Send(child.NewChannel(conn, conn), reply{Problem: problemOf(reason)})
	}
	_ = conn.Close()
}

func (d Daemon) session(conn net.Conn) error {
	client := child.NewChannel(conn, conn)
	_ = conn.SetDeadline(time.Now().Add(controlTimeout))
	r, err := child.Receive[request](client)
	if err != nil {
		return fmt.Errorf("bad request: %w", err)
	}
	w, err := d.admit(r)
	if err != nil {
		return err
	}
	process, err := startChild("server", "", w.OneProc, confine.Limit{})
	if err != nil {
		return err
	}
	defer func() { _ = process.Close() }()
	defer time.AfterFunc(d.Timeout, process.Kill).Stop()
	_ = conn.SetDeadline(time.Now().Add(d.Timeout))

	server := &peer{Channel: process.Channel}
	if err := child.Send(client, withProblem(call(server, r))); err != nil {
		return err
	}
	return child.Answer(client, func(cmd command) reply { return withProblem(call(server, cmd)) })
}

func (d Daemon) admit(r request) (work.Workload, error) {
	w, c, err := r.find()
	switch {
	case err != nil:
		return w, err
	case !slices.Contains(d.Workloads, r.Workload):
		return w, fmt.Errorf("the daemon was not started with -work %s", r.Workload)
	case r.IP != d.IP:
		return w, fmt.Errorf("the daemon serves on %s, not %q: give both hosts the same -addr", d.IP, r.IP)
	}
	return w, checkFit(w, c, true)
}
