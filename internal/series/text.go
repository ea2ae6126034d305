package series

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// TextType is the Content-Type of [Text].
const TextType = "text/plain; version=0.0.4; charset=utf-8"

var (
	helpEscaper  = strings.NewReplacer(`\`, `\\`, "\n", `\n`)
	labelEscaper = strings.NewReplacer(`\`, `\\`, "\n", `\n`, `"`, `\"`)
)

// Text returns the families in Prometheus's text format.
func Text(families []Family) []byte {
	var text []byte
	for _, f := range families {
		kind := "gauge"
		if f.Counter {
			kind = "counter"
		}
		text = fmt.Appendf(text, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", f.Name, helpEscaper.Replace(f.Help), kind)
		for _, s := range f.Samples {
			text = fmt.Appendf(text, "%s%s %s\n", f.Name, labelText(f.Labels, s.Labels), strconv.FormatFloat(s.Value, 'f', -1, 64))
		}
	}
	return text
}

func labelText(names, values []string) string {
	if len(names) == 0 {
		return ""
	}
	pairs := make([]string, len(names))
	for i, name := range names {
		// A device may have any name, and one bad label would fail the whole scrape.
		pairs[i] = name + `="` + labelEscaper.Replace(strings.ToValidUTF8(values[i], "\uFFFD")) + `"`
	}
	slices.Sort(pairs)
	return "{" + strings.Join(pairs, ",") + "}"
}
