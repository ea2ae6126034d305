// Package settings reads flags and environment variables as people type them.
// docs/settings.md states the grammar.
package settings

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Trim drops what typing and env files leave around a value: white space,
// quotes and a trailing comma.
func Trim(s string) string {
	return strings.TrimRightFunc(strings.TrimLeftFunc(s, isWrapping), func(r rune) bool { return isWrapping(r) || r == ',' })
}

func isWrapping(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Quotation_Mark, r) }

// List returns a parser of items with commas between them. It refuses a list
// with no item, which as a list of what is allowed would allow everything.
func List[T any](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(s string) (items []T, err error) {
		for field := range strings.SplitSeq(s, ",") {
			if field = Trim(field); field == "" {
				continue
			}
			item, err := parse(field)
			if err != nil {
				return nil, err
			}
			items = append(items, item)
		}
		if len(items) == 0 {
			return nil, errors.New("the list is empty")
		}
		return items, nil
	}
}

// Words is [List] for items that hold no space, so that spaces part them too.
func Words[T any](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(s string) ([]T, error) { return List(parse)(strings.Join(strings.Fields(s), ",")) }
}

// OneOf returns a parser of two or more choices, as they print, in any case.
func OneOf[T any](choices ...T) func(string) (T, error) {
	return func(s string) (none T, err error) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			if names[i] = fmt.Sprint(choice); strings.EqualFold(names[i], Trim(s)) {
				return choice, nil
			}
		}
		last := len(names) - 1
		return none, fmt.Errorf("%q is not %s or %s", s, strings.Join(names[:last], ", "), names[last])
	}
}

// LogOff is the level that lets nothing through.
const LogOff = slog.Level(math.MaxInt32)

// LogLevel reads the lowest level to log, or a word for on or off.
func LogLevel(s string) (slog.Level, error) {
	switch strings.ToLower(Trim(s)) {
	case "debug":
		return slog.LevelDebug, nil
	case "info", "on", "1", "true", "yes":
		return slog.LevelInfo, nil
	case "warn", "warning":
		return slog.LevelWarn, nil
	case "error":
		return slog.LevelError, nil
	case "off", "0", "false", "no", "none":
		return LogOff, nil
	}
	return 0, fmt.Errorf("%q is not info, warn or off", s)
}

// Count reads a whole number.
func Count(s string) (int, error) {
	n, err := strconv.Atoi(Trim(s))
	if err != nil {
		return 0, fmt.Errorf("%q is not a whole number", s)
	}
	return n, nil
}

// Duration reads a time such as 500ms, 10 s or 1m 30s.
func Duration(s string) (time.Duration, error) {
	var joined string
	for field := range strings.FieldsSeq(strings.ToLower(Trim(s))) {
		// Two numbers in a row must not run together.
		if strings.TrimRight(joined, decimal) != joined && strings.TrimLeft(field, decimal) != field {
			joined += " "
		}
		joined += field
	}
	d, err := time.ParseDuration(joined)
	if err != nil {
		return 0, fmt.Errorf("%q is not a time with a unit, such as 500ms, 10s or 2m", s)
	}
	return d, nil
}

const decimal = "0123456789."

// Size reads a positive count of bytes. K, M, G and T are powers of 1024,
// whether or not i, B or iB follows. A part of a byte is dropped.
func Size(s string) (int64, error) {
	number, shift := cutUnit(strings.ToLower(Trim(s)))
	if n, err := strconv.ParseInt(number, 10, 64); err == nil && n > 0 && n <= math.MaxInt64>>shift {
		return n << shift, nil
	}
	// YAML tools write large numbers with an exponent. With neither that nor a
	// unit, the point in 64.000 may be there to group digits.
	isScaled := shift > 0 || strings.Contains(number, "e")
	if f, err := strconv.ParseFloat(number, 64); err == nil && isScaled && strings.Trim(number, decimal+"e+") == "" {
		if size := math.Ldexp(f, shift); size >= 1 && size < math.MaxInt64 {
			return int64(size), nil
		}
	}
	return 0, fmt.Errorf("%q is not a positive size such as 4096, 512M or 1.5GiB", s)
}

func cutUnit(s string) (number string, shift int) {
	s = strings.TrimSuffix(s, "b")
	for i, prefix := range []string{"k", "m", "g", "t"} {
		if number, found := strings.CutSuffix(strings.TrimSuffix(s, "i"), prefix); found {
			return strings.TrimSpace(number), 10 * (i + 1)
		}
	}
	return strings.TrimSpace(s), 0
}
