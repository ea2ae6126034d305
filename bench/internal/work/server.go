package work

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/usage"
)

// A Question asks a server for one part of an [Answer].
type Question string

// The questions.
const (
	AskSpent    Question = "spent"
	AskHeld     Question = "held"
	AskIdleCPU  Question = "idle"
	AskProgress Question = "progress"
	AskRNR      Question = "rnr"
	AskFault    Question = "fault"
)

// An Answer is a server's state.
type Answer struct {
	Spent usage.Spent `json:",omitzero"`
	Held  Held        `json:",omitzero"`
	// IdleCPU is from [usage.IdleCPU], so the answer takes the server's Time.
	IdleCPU float64 `json:",omitzero"`
	// Received is the bytes read so far from each counted sender, at time At of
	// the server's own clock.
	Received []int64          `json:",omitzero"`
	At       time.Duration    `json:",omitzero"`
	RNR      map[string]int64 `json:",omitzero"`
	// Fault is the first error that the server met. It comes with Received too.
	Fault string `json:",omitzero"`
	// Accepted counts its connections, and comes with Fault.
	Accepted int64 `json:",omitzero"`
}

// A Server is the answering end of one round.
type Server struct {
	Time time.Duration                          // how long each measurement lasts
	Dial func(address string) (net.Conn, error) // through the contender

	n        int // the number in the workload's name
	accepted atomic.Int64

	mu       sync.Mutex
	fault    string
	received []*atomic.Int64
}

// Serve runs the server's side of a workload until the listener fails.
func (s *Server) Serve(w Workload, ln net.Listener) {
	s.n = w.n
	s.fail(w.Serve(s, ln))
}

// Answer may be called while the server runs.
func (s *Server) Answer(q Question) (a Answer, err error) {
	switch q {
	case AskSpent:
		a.Spent = usage.ReadSpent()
	case AskHeld:
		a.Held, err = readHeld()
	case AskIdleCPU:
		a.IdleCPU = usage.IdleCPU(s.Time)
	case AskRNR:
		a.RNR = readRNR(deviceClass)
	case AskProgress, AskFault:
		s.mu.Lock()
		defer s.mu.Unlock()
		a.At = now()
		for _, n := range s.received {
			a.Received = append(a.Received, n.Load())
		}
		a.Fault, a.Accepted = s.fault, s.accepted.Load()
	default:
		err = fmt.Errorf("unknown question %q", q)
	}
	return a, err
}

func (s *Server) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fault == "" && err != nil && !errors.Is(err, io.EOF) {
		s.fault = err.Error()
	}
}

func (s *Server) newCounter() *atomic.Int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	counter := new(atomic.Int64)
	s.received = append(s.received, counter)
	return counter
}

// accept gives each connection a goroutine. A handler that returns nil leaves
// its connection open.
func (s *Server) accept(ln net.Listener, handle func(net.Conn) error) error {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		s.accepted.Add(1)
		go func() {
			if err := handle(conn); err != nil {
				s.fail(err)
				_ = conn.Close()
			}
		}()
	}
}
