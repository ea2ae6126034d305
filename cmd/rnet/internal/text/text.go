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

	"github.com/rsock-go/rnet/internal/leaf/units"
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

// Rate writes a figure with a decimal prefix, as in "9.41 Gbit/s".
func Rate(perSecond float64, unit string) string {
	value, prefix := units.Scale(units.Round(perSecond), 1000, "", "k", "M", "G", "T")
	return fmt.Sprintf("%.3g %s%s/s", value, prefix, unit)
}

// Duration writes d to three digits.
func Duration(d time.Duration) string { return time.Duration(units.Round(float64(d))).String() }
