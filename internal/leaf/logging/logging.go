// Package logging holds the logger that the program gave the library.
package logging

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
)

var (
	current atomic.Pointer[slog.Logger]
	silent  = slog.New(slog.DiscardHandler)
	choice  struct {
		sync.Mutex
		made bool
	}
)

// Set replaces the logger. Nil silences the library.
func Set(logger *slog.Logger) {
	choice.Lock()
	defer choice.Unlock()
	choice.made = true
	current.Store(logger)
}

// Suggest sets the logger, unless the program has chosen one, or none.
func Suggest(logger *slog.Logger) {
	choice.Lock()
	defer choice.Unlock()
	if !choice.made {
		current.Store(logger)
	}
}

// Logger is never nil. Call it with no lock held: the handler is the program's.
func Logger() *slog.Logger { return cmp.Or(current.Load(), silent) }

// Silent reports that there is no logger. Unlike Logger().Enabled, it is safe under a lock.
func Silent() bool { return current.Load() == nil }

// A Func is [Now] or [Later].
type Func func(level slog.Level, message string, attrs ...slog.Attr)

// Now logs for a caller that holds no lock.
func Now(level slog.Level, message string, attrs ...slog.Attr) {
	Logger().LogAttrs(context.Background(), level, message, attrs...)
}
