// Package selftest checks a transport's behaviour within a host or between two.
package selftest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock"
)

// Config says what to test, and how hard.
type Config struct {
	Transport rnet.Transport
	Options   endpoint.Options
	// Host is the doctor's report on this host.
	Host *doctor.Report
	// NoSRQ is a stack without shared receive queues. Nil leaves those checks out.
	NoSRQ *rsock.Stack
	// Bytes sizes the hashed transfer, Conns the many connections, and Duration
	// each figure.
	Bytes, Conns int
	Duration     time.Duration
}

func (c *Config) address(hostPort string) endpoint.Address {
	return endpoint.Address{Network: c.Transport.String(), HostPort: hostPort}
}

// options allow the transport under test, and TCP to negotiate over.
func (c *Config) options() endpoint.Options {
	opts := c.Options
	opts.Transports = []rnet.Transport{c.Transport, rnet.TCP}
	return opts
}

func (c *Config) stream() rsock.Config {
	return rsock.Config{Path: ibv.Path{Device: c.Options.Device, Port: c.Options.Port}}
}

// Listen returns the server's half of a test, and its listener.
func (c *Config) Listen(ctx context.Context, hostPort string, log *slog.Logger) (*perf.Server, net.Listener, error) {
	description, err := json.Marshal(c.Host)
	if err != nil {
		return nil, nil, err
	}
	ln, err := c.options().Listen(ctx, c.address(hostPort))
	if err != nil {
		return nil, nil, err
	}
	anyPort := netip.AddrPortFrom(endpoint.AddrPort(ln.Addr()).Addr(), 0)
	sides := map[perf.Side]func() (net.Listener, error){
		perf.SideNegotiated: func() (net.Listener, error) {
			return c.options().Listen(ctx, endpoint.Address{Network: "tcp", HostPort: anyPort.String()})
		},
	}
	if c.NoSRQ != nil {
		sides[perf.SideNoSRQ] = func() (net.Listener, error) {
			admit := func(req rsock.Request) bool { return c.Options.Admits(req.Remote) }
			return c.NoSRQ.Listen(anyPort, rsock.ListenConfig{Config: c.stream(), Admit: admit})
		}
	}
	return &perf.Server{Sides: sides, Description: description, Log: log}, ln, nil
}

// Alone tests against a server in this process. It calls done after each check.
func (c *Config) Alone(ctx context.Context, done func(Check)) *Report {
	r := c.newRun(ctx, "within one process", done)
	var server *perf.Server
	var ln net.Listener
	if r.check("listen", doctor.Fail, func() (err error) {
		server, ln, err = c.Listen(ctx, netip.AddrPortFrom(c.ownAddress(), 0).String(), nil)
		return err
	}) {
		defer server.Start(ctx, ln)()
		r.test(ln.Addr().String(), false)
	}
	return r.Report
}

// Against tests against the server at hostPort. It calls done after each check.
func (c *Config) Against(ctx context.Context, hostPort string, done func(Check)) *Report {
	r := c.newRun(ctx, "against "+hostPort, done)
	r.test(hostPort, true)
	return r.Report
}

func (c *Config) ownAddress() netip.Addr {
	if addr := c.Host.RDMAAddress(c.Options.Device, c.Options.Port); c.Transport == rnet.RDMA && addr.IsValid() {
		return addr
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// A run is one test in progress.
type run struct {
	*Report
	ctx  context.Context
	cfg  *Config
	done func(Check)
}

func (c *Config) newRun(ctx context.Context, between string, done func(Check)) run {
	return run{&Report{Transport: c.Transport.String(), Between: between, Host: c.Host, Passed: true}, ctx, c, done}
}

// check records the outcome of f, as onError if it fails.
func (r run) check(name string, onError doctor.Status, f func() error) bool {
	if r.ctx.Err() != nil {
		r.Passed = false
		return false
	}
	start := time.Now()
	err := f()
	c := Check{Name: name, Status: doctor.OK, Seconds: time.Since(start).Seconds()}
	if err != nil && r.ctx.Err() != nil {
		onError, err = doctor.Fail, context.Cause(r.ctx)
	}
	if err != nil {
		c.Status, c.Error = onError, err.Error()
	}
	r.Checks, r.Passed = append(r.Checks, c), r.Passed && c.Status != doctor.Fail
	r.done(c)
	return err == nil
}

func (r run) test(hostPort string, describe bool) {
	at := r.cfg.address(hostPort)
	server := perf.TargetAt(at, r.cfg.options())
	if !r.check("connect", doctor.Fail, func() error {
		description, err := server.Ask(r.ctx, perf.Request{Op: perf.OpDescribe})
		if err != nil || !describe {
			return err
		}
		if err := json.Unmarshal(description, &r.Peer); err != nil {
			return fmt.Errorf("the server is not rnet selftest -listen: %w", err)
		}
		return nil
	}) {
		return
	}
	r.suite(server, "")

	var side perf.Target
	if r.cfg.NoSRQ != nil && r.check("connect, no SRQ", doctor.Fail, func() (err error) {
		side, err = r.noSRQTarget(server)
		return err
	}) {
		r.suite(side, ", no SRQ")
	}
	// A firewall, or iWARP's use of TCP's ports, can rightly prevent the switch.
	if r.cfg.Transport != rnet.TCP {
		r.check("network tcp switches", doctor.Warn, func() error { return r.negotiate(server, at) })
	}
}

func (r run) suite(target perf.Target, variant string) {
	for _, c := range checks {
		r.check(c.name+variant, doctor.Fail, func() error { return runCheck(r.ctx, target, r.cfg, c.run) })
	}
	for _, trial := range []perf.Trial{{Mode: perf.Latency, Size: 64}, {Mode: perf.Throughput, Size: 128 << 10}, {Mode: perf.Rate, Size: 64}} {
		trial.Targets, trial.Duration = []perf.Target{target}, r.cfg.Duration
		name := string(trial.Mode) + variant
		r.check(name, doctor.Fail, func() error {
			result, err := trial.Run(r.ctx)
			if err == nil {
				r.Figures = append(r.Figures, Figure{name, r.ranOn(result), result})
			}
			return err
		})
	}
}

func (r run) noSRQTarget(server perf.Target) (perf.Target, error) {
	// The stack takes no names, so this finds the address that the name led to.
	conn, err := server.Dial(r.ctx)
	if err != nil {
		return perf.Target{}, err
	}
	ip := endpoint.AddrPort(conn.RemoteAddr()).Addr()
	_ = conn.Close()
	port, err := server.SidePort(r.ctx, perf.SideNoSRQ)
	addr := netip.AddrPortFrom(ip, port)
	return perf.Target{Name: addr.String(), Dial: func(ctx context.Context) (rnet.Conn, error) {
		return r.cfg.NoSRQ.Dial(ctx, addr, rsock.DialConfig{Config: r.cfg.stream()})
	}}, err
}

func (r run) negotiate(server perf.Target, at endpoint.Address) error {
	port, err := server.SidePort(r.ctx, perf.SideNegotiated)
	if err != nil {
		return err
	}
	at.Network = "tcp"
	switched := func(conn rnet.Conn) error { return cmp.Or(halfClose(conn), rnet.FallbackReason(conn)) }
	return runCheck(r.ctx, perf.TargetAt(at.WithPort(port), r.cfg.options()), r.cfg, on(checkedSink, switched))
}
