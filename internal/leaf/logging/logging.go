// Package logging holds the logger that the program gave the library.
package logging

import (
	"cmp"
	"log/slog"
	"sync/atomic"
)

var (
	current atomic.Pointer[slog.Logger]
	silent  = slog.New(slog.DiscardHandler)
)

// Set replaces the logger. Nil silences the library.
func Set(logger *slog.Logger) { current.Store(logger) }

// Logger is never nil. Call it with no lock held: the handler is the program's.
func Logger() *slog.Logger { return cmp.Or(current.Load(), silent) }
