package trial

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

// controlTimeout bounds connecting to a daemon, and a daemon's wait for a request.
const controlTimeout = 10 * time.Second

func playClient(parent *child.Channel) error {
	spec, err := child.Receive[Spec](parent)
	if err != nil {
		return err
	}
	ended := make(chan error, 2)
	go func() {
		_, err := child.Receive[struct{}](parent)
		ended <- err
	}()
	go func() { ended <- child.Send(parent, resultOf(measure(spec))) }()
	return <-ended
}

func measure(spec Spec) (result Result, err error) {
	w, c, err := spec.request().find()
	if err != nil {
		return result, err
	}
	client := &work.Client{Contender: c, Remote: spec.Daemon != "", Time: spec.Time, Command: spec.Command, StartMember: startMember}
	var peers []*peer
	defer func() {
		for _, p := range peers {
			err = p.finish(err)
		}
	}()
	for range w.Peers {
		p, err := startPeer(spec, w, c)
		if err != nil {
			return result, err
		}
		peers, client.Peers = append(peers, p), append(client.Peers, p)
		spec.Profile = "" // the first server stands for all
	}
	if usesTool(w, c) {
		return measureTool(spec, w, c.Tool, peers[0])
	}
	// A server starts the hog of its own host.
	if w.BusyCores && client.Remote {
		hog, err := startHog()
		if err != nil {
			return result, err
		}
		defer func() { _ = hog.Close() }()
	}
	result.Figures, err = w.Run(client)
	result.Chosen = client.Chosen()
	return result, err
}

// A peer is the control channel to a server.
type peer struct {
	*child.Channel
	io.Closer
	address string
	pid     int
}

func startPeer(spec Spec, w work.Workload, c contender.Contender) (*peer, error) {
	p, err := connectPeer(spec, w, c)
	if err != nil {
		return nil, err
	}
	r, err := call(p, spec.request())
	if err != nil {
		_ = p.Close()
		return nil, err
	}
	p.address = r.Address
	// A daemon picks the port, but never the host that the traffic goes to.
	if spec.Daemon != "" {
		_, port, _ := net.SplitHostPort(r.Address)
		p.address = net.JoinHostPort(spec.request().IP, port)
	}
	return p, nil
}

func connectPeer(spec Spec, w work.Workload, c contender.Contender) (*peer, error) {
	if c.Reach == contender.Simulated {
		near, far := net.Pipe()
		go func() {
			_ = playServer(child.NewChannel(far, far)) // the client sees the channel close
			_ = far.Close()
		}()
		return &peer{Channel: child.NewChannel(near, near), Closer: near}, nil
	}
	if spec.Daemon != "" {
		conn, err := net.DialTimeout("tcp", spec.Daemon, controlTimeout)
		if err != nil {
			return nil, err
		}
		return &peer{Channel: child.NewChannel(conn, conn), Closer: conn}, nil
	}
	server, err := startChild("server", spec.profile("server"), w.OneProc, spec.ServerLimit)
	if err != nil {
		return nil, err
	}
	return &peer{Channel: server.Channel, Closer: server, pid: server.Cmd.Process.Pid}, nil
}

func call[T request | command](p *peer, message T) (r reply, err error) {
	if err = child.Send(p.Channel, message); err == nil {
		r, err = child.Receive[reply](p.Channel)
	}
	if err != nil {
		return r, fmt.Errorf("the server's control channel: %w", err)
	}
	return r, r.err()
}

func (p *peer) Address() string { return p.address }

func (p *peer) PID() int { return p.pid }

func (p *peer) Ask(q work.Question) (work.Answer, error) {
	r, err := call(p, command{Question: q})
	return r.Answer, err
}

// finish ends the server, and adds what it knows to the trial's error.
func (p *peer) finish(err error) error {
	if err != nil {
		if answer, _ := p.Ask(work.AskFault); answer.Fault != "" {
			err = fmt.Errorf("%w; server: %s", err, answer.Fault)
		}
	}
	if exit := p.Close(); exit != nil {
		err = errors.Join(err, fmt.Errorf("server process: %w", exit))
	}
	return err
}
