package negotiate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/leaf/logging"
)

// A Reason is the class of a fallback. Where the transports failed for
// different reasons, the greatest stands for all: it got the furthest.
type Reason uint8

// The reasons, which package rnet documents.
const (
	ReasonRestricted Reason = iota
	ReasonRemote
	ReasonUnavailable
	ReasonNoRoute
	ReasonBrief
	ReasonUnannounced
	ReasonRefused
	ReasonIPsec
	ReasonDenied
	ReasonFailed
	ReasonUnanswered
	ReasonNoMemory
	ReasonUnproven
	ReasonFaulty
	reasonCount
)

var reasonNames = [reasonCount]string{
	"restricted", "remote", "unavailable", "no_route", "brief", "unannounced",
	"refused", "ipsec", "denied", "failed", "unanswered", "no_memory", "unproven", "faulty",
}

func (r Reason) String() string { return reasonNames[r] }

// A cause is why one transport was not used.
type cause struct {
	transport Transport
	reason    Reason
	err       error
	// waited is how long the peer kept the dial waiting. Zero is a prompt failure.
	waited time.Duration
	// remembered marks the echo of an earlier dial's failure.
	remembered bool
}

var errIPsec = errors.New("IPsec protects the TCP connection, and would not protect RDMA")

// onlyTCP also excludes the other transports, unless why is nil.
func (e exclusions) onlyTCP(why error) exclusions {
	for _, transport := range fastTransports {
		e[transport] = cmp.Or(e[transport], why)
	}
	return e
}

// A restriction is a harmless reason not to try a transport.
type restriction string

func (r restriction) Error() string { return string(r) }

// causeOf classifies an error from a stack, or one that kept a call from it.
func causeOf(transport Transport, err error) cause {
	reason := ReasonFailed
	switch {
	case errors.As(err, new(*faultError)):
		reason = ReasonFaulty
	case errors.As(err, new(restriction)), errors.Is(err, ibv.ErrTCPPorts), errors.Is(err, anchor.ErrDetached):
		reason = ReasonRestricted
	case errors.Is(err, errRemote):
		reason = ReasonRemote
	case transport == SHM && errors.Is(err, syscall.EACCES):
		reason = ReasonDenied
	case errors.Is(err, ibv.ErrUnavailable):
		reason = ReasonUnavailable
	case errors.Is(err, ibv.ErrNoRoute), transport == RDMA && errors.Is(err, syscall.EADDRNOTAVAIL):
		reason = ReasonNoRoute
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.ENOBUFS):
		reason = ReasonNoMemory
	case errors.Is(err, syscall.ECONNREFUSED):
		reason = ReasonRefused
	case isTimeout(err):
		reason = ReasonUnanswered
	}
	return cause{transport: transport, reason: reason, err: err}
}

// causeOfUnproven classifies the failure of an offer that was taken.
func causeOfUnproven(transport Transport, what string, err error) cause {
	if errors.Is(err, errIPsec) {
		return cause{transport: transport, reason: ReasonIPsec, err: errIPsec}
	}
	if fault, ok := errors.AsType[*faultError](err); ok {
		return causeOf(transport, fault)
	}
	return cause{transport: transport, reason: ReasonUnproven, err: fmt.Errorf("%s: %w", what, err)}
}

// A Fallback says why a connection is on kernel TCP. It does not change once it
// is shared.
type Fallback struct{ causes []cause }

func (f *Fallback) add(c cause) { f.causes = append(f.causes, c) }

// replace puts c in the place of its transport's causes.
func (f *Fallback) replace(c cause) {
	f.causes = append(slices.DeleteFunc(f.causes, func(old cause) bool { return old.transport == c.transport }), c)
}

// Reason returns the class of the fallback.
func (f *Fallback) Reason() Reason {
	var reason Reason
	for _, c := range f.causes {
		reason = max(reason, c.reason)
	}
	return reason
}

// Cause returns why a transport was not used, or nil if it was not considered.
func (f *Fallback) Cause(transport Transport) error {
	for _, c := range f.causes {
		if c.transport == transport {
			return c.err
		}
	}
	return nil
}

func (f *Fallback) Error() string {
	parts := make([]string, len(f.causes))
	for i, c := range f.causes {
		parts[i] = fmt.Sprintf("%v: %v", c.transport, c.err)
		if c.remembered {
			parts[i] += " (remembered from an earlier dial)"
		}
	}
	return strings.Join(parts, "; ")
}

// Unwrap returns the error of each transport.
func (f *Fallback) Unwrap() []error {
	errs := make([]error, len(f.causes))
	for i, c := range f.causes {
		errs[i] = c.err
	}
	return errs
}

// forbidden is the error of a call that may not fall back.
func (f *Fallback) forbidden(exclusion error) error {
	return fmt.Errorf("%w; tcp: %w", f, exclusion)
}

// Fallbacks counts the connections of network tcp, dialed or accepted, that
// stayed on kernel TCP. Every reason has an entry, under its name.
func (h *Host) Fallbacks() map[string]uint64 {
	counts := make(map[string]uint64, reasonCount)
	for reason := range reasonCount {
		counts[reason.String()] = h.fallbacks[reason].Load()
	}
	return counts
}

func (h *Host) recordFallback(conn *net.TCPConn, why *Fallback, log logging.Func) {
	fallbackByConn.add(conn, why)
	plainMeter.made.Add(1)
	markFallback(conn, why)
	h.countFallback(conn, why, log)
}

// countFallback is for a connection that begins with no path.
func (h *Host) countFallback(conn *net.TCPConn, why *Fallback, log logging.Func) {
	h.fallbacks[why.Reason()].Add(1)
	if !logging.Silent() {
		log(slog.LevelInfo, "connection stays on kernel TCP",
			slog.String("local", conn.LocalAddr().String()), slog.String("remote", conn.RemoteAddr().String()),
			slog.String("reason", why.Reason().String()), slog.String("error", why.Error()))
	}
}

func logFailedBind(addr net.Addr, c cause) {
	if c.reason == ReasonRestricted {
		return
	}
	level := slog.LevelWarn
	if c.reason == ReasonUnavailable || c.reason == ReasonNoRoute {
		level = slog.LevelInfo // a host or an address without an adapter is not at fault
	}
	logging.Logger().Log(context.Background(), level, "listener does not serve a transport",
		"addr", addr.String(), "transport", c.transport.String(), "error", c.err.Error())
}
