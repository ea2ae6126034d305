package negotiate

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

var (
	firstRail  = pair{netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.1")}
	secondRail = pair{netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("198.51.100.1")}
	crossed    = pair{firstRail.local, secondRail.remote}
)

func TestBackoffGrowsToALimitAndForgives(t *testing.T) {
	var b anchor.Backoff
	now := time.Now()
	for _, want := range []time.Duration{250, 500, 1000, 2000, 4000, 4000} {
		until := b.Fail(now)
		require.Equal(t, want*time.Millisecond, until.Sub(now))
		require.Equal(t, until, b.Fail(until.Add(-1)), "failures that come together count once")
		now = until.Add(time.Second)
	}
	now = now.Add(time.Minute)
	assert.Equal(t, 250*time.Millisecond, b.Fail(now).Sub(now))
}

func TestFlappingPairIsShunnedLongerEachTime(t *testing.T) {
	var p pairs
	var last time.Duration
	now := time.Now()
	for range 5 {
		p.noteFailure(firstRail, now)
		shunned := p.choose([]pair{firstRail}, pair{}, now)
		require.False(t, shunned.try)
		require.Greater(t, shunned.wait, last)
		last, now = shunned.wait, now.Add(shunned.wait)

		c := p.choose([]pair{firstRail}, pair{}, now)
		require.Equal(t, choice{pair: firstRail, try: true, trial: true}, c)
		require.Equal(t, choice{wait: trialWait}, p.choose([]pair{firstRail}, pair{}, now), "one tries for all")
		p.noteCheck(firstRail, nil, now)
		p.release(c)
		now = now.Add(time.Second)
	}
	assert.Empty(t, p.load)
}

func TestChoiceOfAPair(t *testing.T) {
	var p pairs
	all, now := []pair{firstRail, crossed, secondRail}, time.Now()
	pick := func(current pair) pair {
		c := p.choose(all, current, now)
		if c.try {
			p.release(c)
		}
		return c.pair
	}
	assert.Equal(t, firstRail, pick(pair{}), "the dial's own comes first")
	p.count(firstRail, 1)
	assert.Zero(t, pick(firstRail), "a connection alone stays")
	p.count(firstRail, 1)
	assert.Equal(t, secondRail, pick(firstRail), "the least load")

	p.noteFailure(secondRail, now)
	p.noteFailure(crossed, now)
	now = now.Add(doubtTime - 1)
	assert.Zero(t, pick(firstRail), "a path that works is not risked for one in doubt")
	assert.Equal(t, firstRail, pick(pair{}), "those in doubt come last")
	now = now.Add(1)
	assert.Equal(t, secondRail, pick(firstRail))
}

func TestPairsThatHaveFailedTakeTurns(t *testing.T) {
	var p pairs
	all, now := []pair{firstRail, secondRail, crossed}, time.Now()
	for _, key := range all {
		p.noteCheck(key, nil, now)
	}
	for i := range 3 * len(all) {
		c := p.choose(all, pair{}, now)
		require.Equal(t, all[i%len(all)], c.pair)
		p.noteFailure(c.pair, now)
		p.release(c)
		now = now.Add(5 * time.Second)
	}
}

func TestOnlyTheFabricsFailuresCountAgainstAPair(t *testing.T) {
	for _, err := range []error{syscall.EHOSTUNREACH, context.DeadlineExceeded, &faultError{size: 1}} {
		assert.True(t, blamesPair(err), err)
	}
	for _, err := range []error{syscall.ENOBUFS, wire.RefusedResources, wire.RefusedJoin, anchor.ErrNotAttached} {
		assert.False(t, blamesPair(fmt.Errorf("join: %w", err)), err)
	}
}

func TestFaultIsRememberedForAWhile(t *testing.T) {
	var p pairs
	fault, now := &faultError{size: 1}, time.Now()
	p.noteCheck(firstRail, fault, now)
	assert.Equal(t, fault, p.recentFault(firstRail, now.Add(doubtTime-1)))
	assert.NoError(t, p.recentFault(firstRail, now.Add(doubtTime)))
	assert.NoError(t, p.recentFault(secondRail, now))
	p.noteCheck(firstRail, nil, now)
	assert.NoError(t, p.recentFault(firstRail, now))
}

func TestTurnToSpreadLapses(t *testing.T) {
	var p pairs
	start := time.Now()
	endFirst, ok := p.takeTurn(start)
	require.True(t, ok)
	_, ok = p.takeTurn(start.Add(maxTurn / 2))
	require.False(t, ok)

	endSecond, ok := p.takeTurn(start.Add(maxTurn))
	require.True(t, ok)
	endFirst()
	_, ok = p.takeTurn(start.Add(maxTurn))
	require.False(t, ok, "a late end frees no other's turn")
	endSecond()
	_, ok = p.takeTurn(start.Add(maxTurn))
	require.True(t, ok)
}
