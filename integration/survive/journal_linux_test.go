package survive

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"

	"github.com/rsock-go/rnet"
)

// A journal keeps the library's log, to explain a failure.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func openJournal() *journal {
	j := new(journal)
	rnet.SetLogger(slog.New(slog.NewTextHandler(j, nil)))
	return j
}

func (j *journal) Write(line []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, string(line))
	return len(line), nil
}

// take empties the journal, and returns how it began.
func (j *journal) take() string {
	const maxLines = 60
	j.mu.Lock()
	defer j.mu.Unlock()
	lines := j.lines
	if j.lines = nil; len(lines) > maxLines {
		lines = append(lines[:maxLines], fmt.Sprintf("and %d lines more\n", len(lines)-maxLines))
	}
	return strings.Join(lines, "")
}
