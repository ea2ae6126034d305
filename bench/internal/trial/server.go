package trial

import (
	"os"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

// A server is the state of a process that plays that role.
type server struct {
	work.Server
	tool *toolServer // nil unless an outside tool does the work
	hog  *child.Process
}

func playServer(parent *child.Channel) error {
	r, err := child.Receive[request](parent)
	if err != nil {
		return err
	}
	s := server{Server: work.Server{Time: r.Time}}
	defer s.stop()
	address, err := s.start(r)
	if failure := child.Send(parent, reply{Problem: problemOf(err), Address: address}); failure != nil || err != nil {
		return failure
	}
	return child.Answer(parent, s.handle)
}

func (s *server) start(r request) (address string, err error) {
	w, c, err := r.find()
	if err != nil {
		return "", err
	}
	if c.Reach == contender.RDMAAddress {
		if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) == 0 {
			return "", skipError("no RDMA device in /sys/class/infiniband")
		}
	}
	if usesTool(w, c) {
		s.tool = &toolServer{tool: c.Tool, job: jobOf(w, r.IP)}
		return "", nil
	}
	ln, err := c.Listen(r.IP)
	if err != nil {
		return "", err
	}
	s.Dial = c.Dial
	go s.Serve(w, ln)
	if w.BusyCores {
		s.hog, err = startHog()
	}
	return ln.Addr().String(), err
}

func (s *server) handle(cmd command) (r reply) {
	var err error
	switch {
	case s.tool == nil:
		r.Answer, err = s.Answer(cmd.Question)
	case cmd.Question == work.AskFault:
		r.Answer.Fault = s.tool.fault()
	default:
		r.ToolPort, err = s.tool.restart(cmd.ToolCount)
	}
	return withProblem(r, err)
}

func (s *server) stop() {
	if s.tool != nil {
		s.tool.stop()
	}
	if s.hog != nil {
		_ = s.hog.Close()
	}
}
