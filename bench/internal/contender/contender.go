// Package contender names the things that are compared, and connects through
// them.
package contender

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/bench/internal/tool"
)

// ErrUnavailable is matched when this host or this build lacks what a contender
// needs.
var ErrUnavailable = errors.New("unavailable")

// Ability orders what a contender's connections can do.
type Ability int

const (
	// None is for a contender that is only an outside program.
	None Ability = iota
	// OneStream is a single connection with blocking reads and writes.
	OneStream
	// ManyStreams is any number of those.
	ManyStreams
	// FullConn adds deadlines, and a Close that is safe during other calls.
	FullConn
)

// Reach says where a contender's two ends may be.
type Reach int

const (
	// AnyAddress works on loopback and between hosts.
	AnyAddress Reach = iota
	// SameHost never leaves the host.
	SameHost
	// RDMAAddress needs the address of an RDMA device.
	RDMAAddress
	// Simulated has both ends in one process, and carries the right number of
	// bytes but not their values.
	Simulated
)

// A Contender is one way of moving bytes from a client to a server.
type Contender struct {
	Name    string
	Reach   Reach
	Ability Ability
	// Listen listens on a free port of an IP address, or on a name of its own.
	Listen func(ip string) (net.Listener, error)
	Dial   func(address string) (net.Conn, error)
	// Negotiates says that rnet chooses the transport of each connection.
	Negotiates bool
	// Tool, when set, takes over the plain round-trip and write workloads.
	Tool tool.Tool
	// Proxy is how a pair of rnet proxy uses it. It is zero if none does here.
	Proxy Hop
}

// A Hop is the network between two proxies, and the flags that both get.
type Hop struct {
	Network string
	Flags   []string
}

func (c Contender) proxied(network string, flags ...string) Contender {
	c.Proxy = Hop{network, flags}
	return c
}

var all = []Contender{
	Contender{Name: "tcp", Ability: FullConn, Listen: listenTCP, Dial: dialOn(net.Dial, "tcp")}.proxied("tcp", "-transports", "tcp"),
	{Name: "unix", Reach: SameHost, Ability: FullConn, Listen: listenUnix, Dial: dialOn(net.Dial, "unix")},
	{Name: "ring", Reach: SameHost, Ability: OneStream, Listen: listenRing, Dial: dialRing},
	{Name: "sim", Reach: Simulated, Ability: FullConn, Listen: listenSimulated, Dial: dialSimulated},
	onRnet("shm", "shm", SameHost).proxied("shm"),
	onRnet("rdma", "rdma", RDMAAddress),
	onRnet("auto", "tcp", AnyAddress).proxied("tcp"),
	onRnet("auto-rdma", "tcp", RDMAAddress, rnet.RDMA, rnet.TCP),
	{Name: "fallback", Ability: FullConn, Negotiates: true, Listen: listenTCP, Dial: dialOn(new(rnet.Dialer).Dial, "tcp")},
	rsockets("rsockets", tool.Rstream{}),
	rsockets("rsockets-block", tool.Rstream{Blocking: true}),
	rsockets("rsockets-api", nil),
	{Name: "rstream-tcp", Tool: tool.Rstream{Blocking: true, KernelTCP: true}},
	{Name: "verbs", Reach: RDMAAddress, Tool: tool.Perftest{}},
}

func onRnet(name, network string, reach Reach, allowed ...rnet.Transport) Contender {
	dialer, config := &rnet.Dialer{Transports: allowed}, &rnet.ListenConfig{Transports: allowed}
	listen := func(ip string) (net.Listener, error) {
		return config.Listen(context.Background(), network, net.JoinHostPort(ip, "0"))
	}
	return Contender{Name: name, Reach: reach, Ability: FullConn, Negotiates: network == "tcp", Listen: listen, Dial: dialOn(dialer.Dial, network)}
}

func rsockets(name string, t tool.Tool) Contender {
	return Contender{Name: name, Reach: RDMAAddress, Ability: ManyStreams, Listen: listenRsocket, Dial: dialRsocket, Tool: t}
}

// Groups are the names that stand for several contenders.
var Groups = map[string][]string{
	"host":   {"tcp", "unix", "ring", "shm", "auto", "fallback"},
	"device": {"rsockets", "verbs", "rdma"},
	"all":    {"tcp", "unix", "ring", "shm", "auto", "fallback", "rdma", "rsockets", "verbs"},
}

// Find returns the contender with a name.
func Find(name string) (Contender, error) {
	var names []string
	for _, c := range all {
		if c.Name == name {
			return c, nil
		}
		names = append(names, c.Name)
	}
	return Contender{}, fmt.Errorf("unknown contender %q: want one of %s", name, strings.Join(names, ", "))
}

func dialOn(dial func(network, address string) (net.Conn, error), network string) func(string) (net.Conn, error) {
	return func(address string) (net.Conn, error) { return dial(network, address) }
}

func listenTCP(ip string) (net.Listener, error) { return net.Listen("tcp", net.JoinHostPort(ip, "0")) }

// listenUnix takes an abstract name, so that a killed process leaves no file.
func listenUnix(string) (net.Listener, error) { return net.Listen("unix", "@rnet-bench-"+rand.Text()) }
