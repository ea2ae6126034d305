package selftest

import (
	"fmt"
	"io"
	"strings"

	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

// A Report is a whole test.
type Report struct {
	Passed    bool           `json:"passed"`
	Transport string         `json:"transport"`
	Between   string         `json:"between"`
	Host      *doctor.Report `json:"host"`
	// Peer is what the server says of itself.
	Peer    *doctor.Report `json:"peer,omitempty"`
	Checks  []Check        `json:"checks"`
	Figures []Figure       `json:"figures"`
}

// A Check is the outcome of one behaviour.
type Check struct {
	Name    string        `json:"name"`
	Status  doctor.Status `json:"status"`
	Seconds float64       `json:"seconds"`
	Error   string        `json:"error,omitempty"`
}

func (c Check) String() string {
	if c.Status == doctor.OK {
		return fmt.Sprintf("ok    %-28s %.2fs", c.Name, c.Seconds)
	}
	return fmt.Sprintf("%-4s  %-28s %s", strings.ToUpper(string(c.Status)), c.Name, text.Printable(c.Error))
}

// A Figure is a measurement, with what it ran on.
type Figure struct {
	Name  string `json:"name"`
	RanOn string `json:"ranOn"`
	perf.Result
}

func (r *Report) ranOn(result perf.Result) string {
	switch result.Transport {
	case "tcp":
		return "kernel TCP"
	case "shm":
		return "shared memory"
	}
	for _, d := range r.Host.Devices {
		if d.Name == result.Device {
			return d.Kind() + " " + d.Name
		}
	}
	return "device " + result.Device
}

// PrintSummary writes what follows the host's report and the checks.
func (r *Report) PrintSummary(w io.Writer) {
	if len(r.Figures) > 0 {
		fmt.Fprintf(w, "\n== Figures: one connection, %s\n", text.Printable(r.Between))
	}
	for _, f := range r.Figures {
		fmt.Fprintf(w, "%-19s %7s  %s  on %s\n", f.Name, units.ExactBytes(f.Size), f.Summary(), text.Printable(f.RanOn))
	}
	if r.Peer != nil {
		fmt.Fprintln(w, "\n== The server, by its own account")
		r.Peer.Print(w, "> ")
	}
	verdict := "PASS"
	if !r.Passed {
		verdict = "FAIL"
	}
	fmt.Fprintf(w, "\n%s: %s, %s\n", verdict, r.Transport, text.Printable(r.Between))
}
