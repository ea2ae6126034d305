package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

// A Dial is what connecting to an address gave.
type Dial struct {
	Address string `json:"address"`
	// Transport is empty if the dial failed.
	Transport string `json:"transport,omitempty"`
	Device    string `json:"device,omitempty"`
	// Reason is the class of a fallback to kernel TCP.
	Reason string `json:"reason,omitempty"`
	// Why says what failed, or what kept the dial from a better transport.
	Why string `json:"why,omitempty"`
}

var fallbackFixes = map[rnet.Reason][]string{
	rnet.ReasonRestricted:  {"unset RNET_TRANSPORTS  # and leave out -transports"},
	rnet.ReasonUnavailable: {"# see the problems above"},
	rnet.ReasonNoRoute:     {"rnet doctor FABRIC_ADDRESS:PORT  # the server's address on an RDMA interface"},
	rnet.ReasonFaulty:      {mtuFix, driverFix, "rnet doctor  # on each host, to tell a faulty adapter from the links between them"},
	rnet.ReasonUnanswered:  {"rnet selftest -listen :7471  # on the server; then here: rnet selftest SERVER:7471", "# RoCE needs UDP port 4791 open, and one MTU along the path"},
	rnet.ReasonIPsec:       {"# none, if the bytes must stay encrypted; otherwise dial an address that IPsec does not cover"},
	rnet.ReasonDenied:      {"# let this user into the shared folder, as above"},
	rnet.ReasonUnproven:    {"rnet doctor SERVER:PORT  # the server's own address, with no NAT or proxy between"},
}

// CheckDial connects to an address, sends nothing, and records the transport. It
// ends with a reset, which no server can take for an empty stream.
func (r *Report) CheckDial(ctx context.Context, to endpoint.Address, opts endpoint.Options) {
	d := &Dial{Address: to.String()}
	r.Dial = d
	conn, err := opts.Dial(ctx, to)
	if err != nil {
		d.Why = err.Error()
		_, port, _ := net.SplitHostPort(to.HostPort)
		fix := []string{"ss -ltn sport = :" + port + "  # on the server: is it listening?"}
		if !to.Negotiates() {
			fix = []string{"rnet doctor  # on the server, which must listen on network " + to.Network}
		} else if why, ok := errors.AsType[*rnet.FallbackError](err); ok && why.Reason() == rnet.ReasonFaulty {
			fix = fallbackFixes[rnet.ReasonFaulty]
		}
		r.problem("dial", Fail, DialFailed, d.Why, fixOr(err, fix...)...)
		r.preferFixOf(func() bool { return r.checkRefusal(ctx, to, err) })
		return
	}
	defer endpoint.Reset(conn)
	awaitLatePath(ctx, conn)
	transport := rnet.TransportOf(conn)
	if why, ok := errors.AsType[*rnet.FallbackError](rnet.FallbackReason(conn)); ok {
		d.Transport, d.Reason, d.Why = rnet.TCP.String(), string(why.Reason()), why.Error()
		fix, known := fallbackFixes[why.Reason()]
		if !known {
			fix = []string{"rnet doctor  # on the server, which must listen with rnet"}
		}
		r.problem("dial", Warn, FellBack, fmt.Sprintf("%v gets tcp, because %s", to, d.Why), fixOr(why, fix...)...)
		if wantsSHM(opts) {
			r.preferFixOf(func() bool { return r.checkWhereabouts(ctx, conn, why.Cause(rnet.SHM)) })
		}
		return
	}
	d.Transport = transport.String()
	detail := fmt.Sprintf("%v gets %v", to, transport)
	if transport == rnet.RDMA {
		stats, _ := rnet.StatsOf(conn)
		d.Device = stats.Device
		detail += " through " + d.Device
		if to.Negotiates() {
			d.Why = "shm needs a server on this host, in this network namespace or with a shared folder, that allows it"
			detail += "; " + d.Why
		}
	}
	r.pass("dial", detail)
	if transport == rnet.RDMA && to.Negotiates() && wantsSHM(opts) {
		r.checkWhereabouts(ctx, conn, nil)
	}
}

// awaitLatePath gives a slow server 2 s. At a shared port or through a folder, a
// dial returns before the path has joined.
func awaitLatePath(ctx context.Context, conn net.Conn) {
	for deadline := time.Now().Add(2 * time.Second); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		why, onTCP := errors.AsType[*rnet.FallbackError](rnet.FallbackReason(conn))
		if _, mayJoin := rnet.StatsOf(conn); !onTCP || !mayJoin || why.Reason() != rnet.ReasonUnproven {
			return
		}
	}
}

func wantsSHM(opts endpoint.Options) bool {
	allowed, _ := settings.Transports.Read() // checkEnvironment reports a bad one
	return (len(allowed) == 0 || slices.Contains(allowed, "shm")) && (len(opts.Transports) == 0 || slices.Contains(opts.Transports, rnet.SHM))
}

// preferFixOf runs a further check. If that finds the cause and has a fix, the
// last finding loses its more general one.
func (r *Report) preferFixOf(check func() (sure bool)) {
	last := len(r.Findings) - 1
	if check() && len(r.Findings[last+1].Fix) > 0 {
		r.Findings[last].Fix = nil
	}
}
