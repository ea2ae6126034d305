// Package doctor finds out why a host cannot use RDMA or shared memory.
package doctor

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
)

// A Status grades a finding.
type Status string

// The statuses.
const (
	OK Status = "ok"
	// Warn costs speed or a spare port. Fail keeps a transport from working.
	Warn Status = "warn"
	Fail Status = "fail"
)

// A Code names a problem, for scripts.
type Code string

// The problems.
const (
	Unsupported     Code = "unsupported"
	NoLibrary       Code = "no_library"
	NoDriver        Code = "no_driver"
	NoModule        Code = "no_module"
	NoDevice        Code = "no_device"
	NoNode          Code = "no_node"
	NoPermission    Code = "no_permission"
	PortDown        Code = "port_down"
	NoInterface     Code = "no_interface"
	NoAddress       Code = "no_address"
	IWARP           Code = "iwarp"
	UnusableAdapter Code = "unusable_adapter"
	MemlockLow      Code = "memlock_low"
	MemlockSmall    Code = "memlock_small"
	Environment     Code = "environment"
	UnknownVariable Code = "unknown_variable"
	LosesLarge      Code = "loses_large"
	Corrupts        Code = "corrupts"
	TransferFailed  Code = "transfer_failed"
	DialFailed      Code = "dial_failed"
	FellBack        Code = "fallback"
	SharedFolder    Code = "shared_folder"
	OtherNamespace  Code = "other_namespace"
	OtherLoopback   Code = "other_loopback"
	OtherUser       Code = "other_user"
	BehindNAT       Code = "nat"
	MaybeThisHost   Code = "maybe_this_host"
)

// A Finding is the outcome of one check.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Code   Code   `json:"code,omitempty"`
	Detail string `json:"detail"`
	// Fix holds shell commands, each of which may end in a comment.
	Fix []string `json:"fix,omitempty"`
}

// A Report is everything that the doctor found.
type Report struct {
	System   System    `json:"system"`
	Devices  []Device  `json:"devices"`
	Findings []Finding `json:"findings"`
	// Working lists the transports that carried a transfer within the host.
	Working []string `json:"working"`
	Dial    *Dial    `json:"dial,omitempty"`
}

// Works reports whether a transport carried a transfer.
func (r *Report) Works(transport string) bool { return slices.Contains(r.Working, transport) }

func (r *Report) pass(check, detail string) {
	r.Findings = append(r.Findings, Finding{Check: check, Status: OK, Detail: detail})
}

func (r *Report) problem(check string, status Status, code Code, detail string, fix ...string) {
	r.Findings = append(r.Findings, Finding{check, status, code, detail, fix})
}

func (r *Report) has(code Code) bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Code == code })
}

// Print writes the report for a reader. The report may be a peer's, so every
// line is escaped and starts with prefix.
func (r *Report) Print(w io.Writer, prefix string) {
	line := func(format string, args ...any) {
		fmt.Fprintln(w, strings.TrimRight(prefix+text.Printable(fmt.Sprintf(format, args...)), " "))
	}
	s := r.System
	line("rnet %s, %s, %s, %d CPUs", s.Version, s.Go, s.Platform, s.CPUs)
	if details := joinKnown("", s.OS, "kernel ", s.Kernel, "", s.CPU); details != "" {
		line("%s", details)
	}
	for _, d := range r.Devices {
		line("")
		line("%s: %s", d.Name, joinKnown("", d.Kind(), "", d.protocol(), "driver ", d.Driver, "board ", d.Board, "firmware ", d.Firmware, "NUMA node ", d.NUMANode))
		for _, p := range d.Ports {
			line("  port %d: %s", p.Number, joinKnown("", p.State, "link ", p.PhysicalState, "", p.LinkLayer, "", p.Rate, "MTU ", nonzero(p.MTU)))
			for _, i := range p.Interfaces {
				line("    interface %s: %s", i.Name, joinKnown("MTU ", nonzero(i.MTU), "", strings.Trim(fmt.Sprint(i.Addresses), "[]")))
			}
			for _, g := range p.GIDs {
				line("    GID %d: %s", g.Index, joinKnown("", g.Address.String(), "", g.Type, "on ", g.Interface))
			}
		}
	}
	line("")
	for _, f := range r.Findings {
		status, detail := string(f.Status), f.Detail
		if f.Status != OK {
			status, detail = strings.ToUpper(status), fmt.Sprintf("%s [%s]", detail, f.Code)
		}
		line("%-4s  %-11s %s", status, f.Check, detail)
		for _, fix := range f.Fix {
			line("%17s %s", "fix:", fix)
		}
	}
	line("")
	line("Working on this host: %s", cmp.Or(strings.Join(r.Working, ", "), "nothing"))
}

// joinKnown takes pairs of a label and a value, and leaves out empty values.
func joinKnown(pairs ...string) string {
	var parts []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			parts = append(parts, pair[0]+pair[1])
		}
	}
	return strings.Join(parts, ", ")
}

func nonzero(n int) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprint(n)
}

// RDMAAddress returns the address of the first active port that has one. An
// empty device or a zero port matches any.
func (r *Report) RDMAAddress(device string, port int) netip.Addr {
	for _, d := range r.Devices {
		for _, p := range d.Ports {
			if (device == "" || device == d.Name) && (port == 0 || port == p.Number) && p.active() && p.address().IsValid() {
				return p.address()
			}
		}
	}
	return netip.Addr{}
}
