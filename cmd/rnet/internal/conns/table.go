package conns

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const (
	unknown = "?"
	none    = "-"
)

// Print writes a table, in which only the last column has spaces.
func (r *Report) Print(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	table := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	line := func(cells, rates []string, reason string) {
		if r.hasRates {
			cells = slices.Concat(cells, rates)
		}
		for _, cell := range cells {
			fmt.Fprint(table, strings.ReplaceAll(text.Printable(cmp.Or(cell, unknown)), " ", `\x20`), "\t")
		}
		fmt.Fprintln(table, text.Printable(reason))
	}
	line(strings.Fields("PROCESS PID LOCAL REMOTE TRANSPORT DEVICE CARRIER WRITTEN READ BY-TCP SEND-Q RECV-Q MOVES"), []string{"WRITTEN/S", "READ/S"}, "REASON")
	for _, c := range r.Conns {
		device, atLeast := cmp.Or(c.Device, none), ""
		if c.Transport == "" {
			device, atLeast = unknown, "+"
		}
		line([]string{
			c.Name, strconv.Itoa(c.PID), c.Local, c.Remote, c.Transport, device, c.Carrier, size(c.Written), size(c.Read), c.shareOfTCP(),
			strconv.Itoa(c.SendQueue) + atLeast, strconv.Itoa(c.RecvQueue) + atLeast, number(c.Moves),
		}, []string{size(c.WriteRate), size(c.ReadRate)}, c.explanation())
	}
	return cmp.Or(table.Flush(), buffered.Flush())
}

func (c *Conn) explanation() string {
	switch {
	case c.Transport == "":
		return unknown
	case c.Why != "":
		return c.Reason + " (" + c.Why + ")"
	case c.Reason == "" && c.Carrier != c.Transport && c.LastMove != "":
		return "moved (" + c.LastMove + ")"
	case c.Reason == "" && c.Carrier != c.Transport && *c.Written > 0:
		return "not switched yet"
	}
	return cmp.Or(c.Reason, none)
}

func (c *Conn) shareOfTCP() string {
	if c.Written == nil {
		return unknown
	}
	all := float64(*c.Written) + float64(*c.Read)
	if all == 0 {
		return none
	}
	return fmt.Sprintf("%.0f%%", 100*min((float64(*c.TCPWritten)+float64(*c.TCPRead))/all, 1))
}

func number(n *uint64) string {
	if n == nil {
		return unknown
	}
	return strconv.FormatUint(*n, 10)
}

func size[N uint64 | float64](bytes *N) string {
	if bytes == nil {
		return unknown
	}
	value, unit := units.ScaleBytes(float64(*bytes))
	if unit != "B" {
		value = units.Round(value)
	}
	return strconv.FormatFloat(value, 'f', -1, 64) + unit
}
