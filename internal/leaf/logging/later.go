package logging

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// maxWaiting bounds the records that wait for a slow handler. Later ones are only counted.
const maxWaiting = 4096

type entry struct {
	handler slog.Handler
	record  slog.Record
}

var queue struct {
	sync.Mutex
	waiting  []entry
	dropped  int
	draining bool
}

// Later logs for a caller that holds a lock. Such records keep their order and their time.
func Later(level slog.Level, message string, attrs ...slog.Attr) {
	if Silent() {
		return
	}
	record := slog.NewRecord(time.Now(), level, message, 0)
	record.AddAttrs(attrs...)
	queue.Lock()
	defer queue.Unlock()
	if len(queue.waiting) == maxWaiting {
		queue.dropped++
		return
	}
	if queue.waiting = append(queue.waiting, entry{Logger().Handler(), record}); !queue.draining {
		queue.draining = true
		go drain()
	}
}

func drain() {
	for {
		queue.Lock()
		waiting, dropped := queue.waiting, queue.dropped
		queue.waiting, queue.dropped, queue.draining = nil, 0, len(waiting) > 0
		queue.Unlock()
		if len(waiting) == 0 {
			return
		}
		for _, e := range waiting {
			if e.handler.Enabled(context.Background(), e.record.Level) {
				_ = e.handler.Handle(context.Background(), e.record) // as slog.Logger does
			}
		}
		if dropped > 0 {
			Logger().Warn("log records dropped, since the handler was too slow", "count", dropped)
		}
	}
}
