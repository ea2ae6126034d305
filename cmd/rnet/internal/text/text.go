// Package text writes the command's figures, and keeps foreign text from
// steering a terminal.
package text

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"
)

// Printable escapes what is not printable, line breaks included.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// JSON writes an indented document. It also escapes what is not printable
// beyond ASCII, which package json leaves as it is.
func JSON[T any](value T) (string, error) {
	var raw, b strings.Builder
	encoder := json.NewEncoder(&raw)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		return "", err
	}
	for _, r := range raw.String() {
		if r == '\n' || strconv.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String(), nil
}

// Size writes a count of bytes in the largest unit that divides it.
func Size[N int | int64](n N) string {
	units := []string{"B", "KiB", "MiB", "GiB"}
	for n != 0 && n%1024 == 0 && len(units) > 1 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprintf("%d %s", n, units[0])
}

// Rate writes a figure with a decimal prefix, as in "9.41 Gbit/s".
func Rate(perSecond float64, unit string) string {
	prefixes := []string{"", "k", "M", "G", "T"}
	for perSecond >= 999.5 && len(prefixes) > 1 {
		perSecond, prefixes = perSecond/1000, prefixes[1:]
	}
	return fmt.Sprintf("%.3g %s%s/s", perSecond, prefixes[0], unit)
}

// Duration writes d to three digits.
func Duration(d time.Duration) string {
	step := time.Duration(1)
	for d/step >= 1000 {
		step *= 10
	}
	return d.Round(step).String()
}
