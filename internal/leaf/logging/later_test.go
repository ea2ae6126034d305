package logging

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A gatedLog takes no line until open is closed.
type gatedLog struct {
	open  chan struct{}
	lines []string
}

func (l *gatedLog) Write(line []byte) (int, error) {
	<-l.open
	_, rest, _ := strings.Cut(strings.TrimSpace(string(line)), " ")
	l.lines = append(l.lines, rest)
	return len(line), nil
}

func TestLaterKeepsOrderAndNeverWaitsForTheHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := &gatedLog{open: make(chan struct{})}
		Set(slog.New(slog.NewTextHandler(log, nil)))
		defer Set(nil)

		Later(slog.LevelDebug, "not enabled")
		Later(slog.LevelWarn, "first")
		synctest.Wait()
		for i := range maxWaiting + 3 {
			Later(slog.LevelInfo, "next", slog.Int("i", i))
		}
		close(log.open)
		synctest.Wait()

		require.Len(t, log.lines, 1+maxWaiting+1)
		assert.Equal(t, "level=WARN msg=first", log.lines[0])
		for i, line := range log.lines[1:][:maxWaiting] {
			require.Equal(t, fmt.Sprint("level=INFO msg=next i=", i), line)
		}
		assert.Contains(t, log.lines[1+maxWaiting], "count=3")
	})
}
