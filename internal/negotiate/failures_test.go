package negotiate

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func destinationAt(transport Transport, port int) destination {
	return destination{transport: transport, addr: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), uint16(port))}
}

func (m *failureMemory) holds(dst destination, now time.Time) bool {
	_, held := m.recall(dst, time.Second, now)
	return held
}

func TestSlowFailuresBackOffUpToALimit(t *testing.T) {
	var m failureMemory
	dst, silence, now := destinationAt(RDMA, 1), cause{reason: ReasonUnanswered, waited: time.Second}, time.Now()
	want := firstBackoff
	for range 100 {
		m.record(dst, silence, now)
		m.record(dst, silence, now.Add(time.Second)) // a dial that was already under way
		require.True(t, m.holds(dst, now.Add(want-1)))
		now = now.Add(want)
		require.False(t, m.holds(dst, now))
		want = min(2*want, maxBackoff)
	}
	assert.False(t, m.holds(destinationAt(RDMA, 2), now.Add(-1)), "another port")

	now = now.Add(2 * maxBackoff)
	m.record(dst, silence, now)
	assert.False(t, m.holds(dst, now.Add(firstBackoff)), "an old run of failures is forgotten")
}

func TestRefusalsAreBarelyRemembered(t *testing.T) {
	var m failureMemory
	refusal, now := cause{reason: ReasonRefused}, time.Now()
	for run := 1; run < 20; run++ {
		m.record(destinationAt(RDMA, 1), refusal, now)
		m.record(destinationAt(RDMA, 2), cause{reason: ReasonNoMemory}, now)
		m.record(destinationAt(SHM, 1), refusal, now)
		require.Equal(t, run >= promptFailureRun, m.holds(destinationAt(RDMA, 1), now))
		require.False(t, m.holds(destinationAt(RDMA, 2), now))
		require.False(t, m.holds(destinationAt(SHM, 1), now))
		now = now.Add(promptFailureBackoff)
		require.False(t, m.holds(destinationAt(RDMA, 1), now))
	}
}

func TestFailureMemoryIsBounded(t *testing.T) {
	var m failureMemory
	now := time.Now()
	for port := range 2 * maxRemembered {
		m.record(destinationAt(RDMA, port), cause{reason: ReasonUnanswered, waited: time.Second}, now)
		require.True(t, m.holds(destinationAt(RDMA, port), now))
	}
	assert.Len(t, m.table, maxRemembered)
}

func TestImpatientDialDoesNotSpeakForAPatientOne(t *testing.T) {
	var m failureMemory
	dst, now := destinationAt(SHM, 1), time.Now()
	m.record(dst, cause{reason: ReasonUnanswered, waited: time.Millisecond}, now)
	_, held := m.recall(dst, time.Millisecond, now)
	assert.True(t, held)
	assert.False(t, m.holds(dst, now))

	m.record(dst, cause{reason: ReasonUnanswered, waited: time.Second}, now)
	assert.True(t, m.holds(dst, now))
	assert.False(t, m.holds(dst, now.Add(firstBackoff)), "the impatient dial is no part of the run")
}
