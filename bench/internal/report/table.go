package report

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

// Table writes the medians, with the headline's spread and its ratio to the
// baseline.
func Table(w io.Writer, b Block) error {
	columns := b.units()
	if b.Headline != stats.TimePerOp {
		// It only repeats the rate.
		columns = slices.DeleteFunc(columns, func(u stats.Unit) bool { return u == stats.TimePerOp })
	}
	var text, notes strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	line := func(cells []string) { _, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) }

	header := []string{b.Workload, heading(b.Headline), "spread", "vs " + b.Rows[0].Contender}
	for _, unit := range columns[1:] {
		header = append(header, heading(unit))
	}
	line(header)
	baseline := b.Rows[0].summary(b.Headline)
	for i, row := range b.Rows {
		headline := row.summary(b.Headline)
		cells := []string{"  " + row.Contender, row.cell(b.Headline), formatSpread(headline), ""}
		if i > 0 {
			cells[3] = formatRatio(headline, baseline)
		}
		for _, unit := range columns[1:] {
			cells = append(cells, row.cell(unit))
		}
		line(cells)
		if row.Note != "" {
			fmt.Fprintf(&notes, "  * %s: %s\n", row.Contender, printable(row.Note))
		}
	}
	_ = table.Flush()
	_, err := fmt.Fprintf(w, "%s%s\n", &text, &notes)
	return err
}

func (r Row) cell(unit stats.Unit) string {
	if s := r.summary(unit); s.N > 0 {
		return formatValue(unit, s.Median)
	}
	return "-"
}

func formatSpread(s stats.Summary) string {
	if spread, defined := s.Spread(); defined {
		return fmt.Sprintf("±%.0f%%", 100*spread)
	}
	return "-"
}

// formatRatio marks with "~" a ratio that the rounds do not tell from 1.
func formatRatio(s, baseline stats.Summary) string {
	if s.N == 0 || baseline.Median <= 0 {
		return "-"
	}
	ratio := threeDigits(s.Median/baseline.Median) + "x"
	if s.Overlaps(baseline) {
		return "~" + ratio
	}
	return ratio
}

// heading drops the "ns" of a time, since each cell has its own unit.
func heading(unit stats.Unit) string {
	if unit == stats.TimePerOp {
		return "time/op"
	}
	return strings.Replace(string(unit), "-ns", "", 1)
}

func formatValue(unit stats.Unit, value float64) string {
	numerator, _, _ := strings.Cut(string(unit), "/")
	switch {
	case strings.HasSuffix(string(unit), string(stats.Throughput)):
		return withUnit(units.Scale(value, 1000, "B/s", "kB/s", "MB/s", "GB/s"))
	case unit == stats.TimePerOp, strings.HasSuffix(numerator, "-ns"):
		return formatTime(value)
	case strings.HasSuffix(numerator, "-B"):
		return formatBytes(value)
	}
	value, prefix := units.Scale(value, 1000, "", "k", "M", "G")
	return threeDigits(value) + prefix
}

func formatTime(ns float64) string { return withUnit(units.Scale(ns, 1000, "ns", "µs", "ms", "s")) }

func formatBytes(n float64) string { return withUnit(units.ScaleBytes(n)) }

func withUnit(value float64, unit string) string { return threeDigits(value) + " " + unit }

func threeDigits(value float64) string { return strconv.FormatFloat(units.Round(value), 'f', -1, 64) }
