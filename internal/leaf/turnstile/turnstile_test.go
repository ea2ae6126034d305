package turnstile

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestEveryWaiterSeesTheLatestDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, start := New(), time.Now()
		gate.SetDeadline(start.Add(time.Second))
		var waiters sync.WaitGroup
		for range 3 {
			waiters.Go(func() {
				gate.Await(func(expired bool) bool { return expired })
				assert.Equal(t, time.Hour, time.Since(start))
			})
		}
		synctest.Wait()
		gate.SetDeadline(time.Time{})
		time.Sleep(time.Minute)
		gate.SetDeadline(start.Add(time.Hour))
		waiters.Wait()
	})
}

func TestWaiterInABubbleIsWokenFromOutside(t *testing.T) {
	gate, looked := New(), make(chan struct{}, 3)
	var open atomic.Bool
	go func() {
		<-looked
		gate.Wake()
		<-looked
		open.Store(true)
		gate.Wake()
	}()
	synctest.Test(t, func(t *testing.T) {
		gate.Await(func(expired bool) bool {
			assert.False(t, expired)
			defer func() { looked <- struct{}{} }()
			return open.Load()
		})
	})
}
