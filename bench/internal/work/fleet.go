package work

import (
	"math"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

const (
	memoryPerClient stats.Unit = "pss-B/client"
	clientsOnSHM    stats.Unit = "on-shm"

	// idleSpell is the time from a crowd's last traffic to the reading of its cost.
	idleSpell = 5 * time.Second
	// maxWakes is how many members time a first message of each size.
	maxWakes = 32
	// wakeGap lets the server fall asleep between two of those.
	wakeGap = 10 * time.Millisecond
)

// fleet measures what n idle client processes cost a server and a busy client.
// The second peer is a server that never has a crowd.
func (c *Client) fleet(n int) (stats.Figures, error) {
	crowded, empty := c.Peers[0], c.Peers[1]
	before, err := footprintOf(crowded)
	if err != nil {
		return nil, err
	}
	idle := &crowd{client: c}
	if err := idle.gather(n); err != nil {
		return nil, err
	}
	time.Sleep(idleSpell)
	after, err := footprintOf(crowded)
	if err != nil {
		return nil, err
	}
	f := costPerClient(before, after, n)
	answer, err := crowded.Ask(AskIdleCPU)
	if err != nil {
		return nil, err
	}
	f.Add("idle-cpu-ns/s", answer.IdleCPU)
	onSHM, err := idle.countShared(idle.members, order{})
	if err != nil {
		return nil, err
	}
	f.Add(clientsOnSHM, float64(onSHM))

	trip, rate, err := c.busySpeed(crowded)
	if err != nil {
		return nil, err
	}
	wakes, err := timeWakes(idle.members)
	if err != nil {
		return nil, err
	}
	if err := idle.disperse(); err != nil {
		return nil, err
	}
	if err := awaitRelease(crowded); err != nil {
		return nil, err
	}
	tripAlone, rateAlone, err := c.busySpeed(empty)
	f.Add("rtt-ns", trip)
	f.Add("rtt-alone-ns", tripAlone)
	f.Add(stats.Throughput, rate)
	f.Add("alone-B/s", rateAlone)
	return append(f, wakes...), err
}

func costPerClient(before, after footprint, n int) (f stats.Figures) {
	add := func(unit stats.Unit, growth int64) { f.Add(unit, float64(growth)/float64(n)) }
	add(memoryPerClient, after.proportional-before.proportional)
	add("shmem-B/client", after.hostShared-before.hostShared)
	add("vm-B/client", after.addressSpace-before.addressSpace)
	add("fds/client", after.Descriptors-before.Descriptors)
	add("goroutines/client", after.Goroutines-before.Goroutines)
	return f
}

// busySpeed measures rtt-64 and write-1m from this process to one server.
func (c *Client) busySpeed(server Peer) (tripNs, bytesPerSecond float64, err error) {
	busy := &Client{Contender: c.Contender, Peers: []Peer{server}, Time: c.Time}
	trips, err := busy.roundTrips(smallMessage)
	if err != nil {
		return 0, 0, err
	}
	written, err := busy.measureWrites(floodMessage)
	for transport, connections := range busy.Chosen() {
		for range connections {
			c.noteChoice(transport + " (busy)")
		}
	}
	tripNs, _ = trips.Get(stats.TimePerOp)
	bytesPerSecond, _ = written.Get(stats.Throughput)
	return tripNs, bytesPerSecond, err
}

// timeWakes gives the median of a member's first round trip since it joined, for
// two sizes. A member has only one first, so they take the sizes in turn.
func timeWakes(members []*child.Process) (f stats.Figures, err error) {
	sizes := [2]int{smallMessage, maxMemberMessage}
	var times [2][]float64
	samples := min(len(members), len(sizes)*maxWakes)
	for i := range samples {
		time.Sleep(wakeGap)
		result, err := tell(members[i*len(members)/samples], order{Trips: 1, Size: sizes[i%2]})
		if err != nil {
			return nil, err
		}
		times[i%2] = append(times[i%2], float64(result.Last))
	}
	for i, unit := range []stats.Unit{"first-64-ns", "first-1m-ns"} {
		if s := stats.Summarize(times[i]); s.N > 0 {
			f.Add(unit, s.Median)
		}
	}
	return f, nil
}

// awaitRelease waits, for settleLimit at most, until a server has stopped closing
// descriptors. Its work for clients that have gone would slow the next measurement.
func awaitRelease(server Peer) error {
	open := int64(math.MaxInt64)
	for deadline := now() + settleLimit; ; time.Sleep(200 * time.Millisecond) {
		answer, err := server.Ask(AskHeld)
		if err != nil || now() > deadline || answer.Held.Descriptors >= open {
			return err
		}
		open = answer.Held.Descriptors
	}
}
