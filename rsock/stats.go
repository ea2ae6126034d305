package rsock

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// Counters count what a connection has done. They only grow.
type Counters struct {
	// Bytes and segments of the application's data, as posted and as arrived.
	BytesSent        uint64 `json:"bytesSent"`
	BytesReceived    uint64 `json:"bytesReceived"`
	SegmentsSent     uint64 `json:"segmentsSent"`
	SegmentsReceived uint64 `json:"segmentsReceived"`
	// Stalls count the waits of writers: for the peer's process to return
	// credits, for its application to read, and for local buffers or queue slots.
	CreditStalls uint64 `json:"creditStalls"`
	WindowStalls uint64 `json:"windowStalls"`
	BufferStalls uint64 `json:"bufferStalls"`
	// Updates return credits or window, in a message of their own or on data.
	UpdatesAlone       uint64 `json:"updatesAlone"`
	UpdatesPiggybacked uint64 `json:"updatesPiggybacked"`
	// Completions counts those of every status.
	Completions uint64 `json:"completions"`
	// Wakeups counts blocked calls that slept rather than spun.
	Wakeups uint64 `json:"wakeups"`
	// Probes counts keepalive probes.
	Probes uint64 `json:"probes"`
	// BytesSpilled were moved out of registered memory to wait for a slow reader.
	BytesSpilled uint64 `json:"bytesSpilled"`
}

// countData counts a message of n bytes, less what is left of its direction's preamble.
func countData(n int, preamble *int, bytes, segments *uint64) {
	hidden := min(n, *preamble)
	if *preamble -= hidden; n > hidden {
		*bytes += uint64(n - hidden)
		*segments++
	}
}

func (c *Counters) add(o Counters) {
	c.BytesSent += o.BytesSent
	c.BytesReceived += o.BytesReceived
	c.SegmentsSent += o.SegmentsSent
	c.SegmentsReceived += o.SegmentsReceived
	c.CreditStalls += o.CreditStalls
	c.WindowStalls += o.WindowStalls
	c.BufferStalls += o.BufferStalls
	c.UpdatesAlone += o.UpdatesAlone
	c.UpdatesPiggybacked += o.UpdatesPiggybacked
	c.Completions += o.Completions
	c.Wakeups += o.Wakeups
	c.Probes += o.Probes
	c.BytesSpilled += o.BytesSpilled
}

// ConnStats is a connection at one moment.
type ConnStats struct {
	Counters
	Network string    `json:"network"`
	Device  string    `json:"device"`
	Port    int       `json:"port"`
	Local   string    `json:"local"`
	Remote  string    `json:"remote"`
	Started time.Time `json:"started"`
	// QP is the queue pair's number. State, MTU and PeerQP are zero where the
	// device cannot say, or once the queue pair is gone.
	QP     uint32      `json:"qp"`
	State  ibv.QPState `json:"state"`
	MTU    int         `json:"mtu"`
	PeerQP uint32      `json:"peerQP"`
	// SendCredits and SendWindow are the messages and bytes that may be sent.
	SendCredits int `json:"sendCredits"`
	SendWindow  int `json:"sendWindow"`
	// RecvWindow is the size of the receive window, and Unread what waits in it.
	RecvWindow int `json:"recvWindow"`
	Unread     int `json:"unread"`
}

// Stats returns the connection's counters and state. It works after Close too.
func (c *Conn) Stats() ConnStats {
	c.querying.Lock()
	defer c.querying.Unlock()
	c.mu.Lock()
	s := ConnStats{
		Counters: c.counts, Network: c.Network(), Device: c.device.attr.Name, Port: c.port,
		Started: c.started, QP: c.qpNum,
		SendWindow: c.sendWindow.Room(), RecvWindow: c.windowSize(), Unread: c.recvWindow.Unread() + c.readTwice,
	}
	s.SendCredits, _ = c.credits.Load()
	qp, ok := c.qp.(ibv.QueryableQP)
	c.mu.Unlock()

	s.Local, s.Remote = c.LocalAddr().String(), c.RemoteAddr().String()
	if ok {
		if attr, err := qp.Query(); err == nil {
			s.State, s.MTU, s.PeerQP = attr.State, attr.MTU, attr.PeerQP
		}
	}
	return s
}

// DeviceStats sums a stack's use of the devices of one name. Its counters
// include connections and devices that are gone.
type DeviceStats struct {
	Counters
	Network string `json:"network"`
	Name    string `json:"name"`
	// FailedCompletions counts by the name of the status. What fails only because
	// a connection has ended counts as flushed, so closing one may add a few.
	FailedCompletions map[string]uint64 `json:"failedCompletions"`
	// Interrupts counts the times a completion channel woke the process.
	Interrupts uint64 `json:"interrupts"`
	// SRQLimits counts the times the shared receive queue reported itself low.
	SRQLimits uint64 `json:"srqLimits"`

	Conns int `json:"conns"`
	CQs   int `json:"cqs"`
	// The pools' registered bytes, and those that are posted or hold data.
	SendPoolBytes int `json:"sendPoolBytes"`
	SendPoolInUse int `json:"sendPoolInUse"`
	RecvPoolBytes int `json:"recvPoolBytes"`
	RecvPoolInUse int `json:"recvPoolInUse"`
}

func (s *DeviceStats) add(o *DeviceStats) {
	s.Counters.add(o.Counters)
	if s.FailedCompletions == nil {
		s.FailedCompletions = map[string]uint64{}
	}
	for status, n := range o.FailedCompletions {
		s.FailedCompletions[status] += n
	}
	s.Interrupts += o.Interrupts
	s.SRQLimits += o.SRQLimits
	s.Conns += o.Conns
	s.CQs += o.CQs
	s.SendPoolBytes += o.SendPoolBytes
	s.SendPoolInUse += o.SendPoolInUse
	s.RecvPoolBytes += o.RecvPoolBytes
	s.RecvPoolInUse += o.RecvPoolInUse
}

type deviceCounters struct {
	wakeups, srqLimits atomic.Uint64
	failures           [32]atomic.Uint64
}

func (c *deviceCounters) countFailure(status ibv.Status) {
	c.failures[min(int(status), len(c.failures)-1)].Add(1)
}

func (d *device) stats() *DeviceStats {
	d.mu.Lock()
	s := &DeviceStats{Counters: d.ended, Conns: len(d.conns), CQs: len(d.pollers), FailedCompletions: map[string]uint64{}}
	conns := slices.Collect(maps.Keys(d.conns))
	d.mu.Unlock()
	for _, c := range conns {
		c.mu.Lock()
		s.Counters.add(c.counts)
		c.mu.Unlock()
	}
	s.Interrupts, s.SRQLimits = d.counts.wakeups.Load(), d.counts.srqLimits.Load()
	for status := range d.counts.failures {
		if n := d.counts.failures[status].Load(); n > 0 {
			s.FailedCompletions[ibv.Status(status).String()] = n
		}
	}
	s.SendPoolBytes, s.SendPoolInUse = d.sends.usage()
	s.RecvPoolBytes, s.RecvPoolInUse = d.receives.usage()
	return s
}

// Stats returns an entry for each name of a device that the stack has used.
func (s *Stack) Stats() []DeviceStats {
	sums := statsByName{}
	s.mu.Lock()
	for name, past := range s.past {
		sums.add(name, past)
	}
	devices := slices.Collect(maps.Values(s.devices))
	s.mu.Unlock()
	for _, d := range devices {
		sums.add(d.attr.Name, d.stats())
	}
	var all []DeviceStats
	for name, sum := range sums {
		sum.Network, sum.Name = s.cfg.Network, name
		all = append(all, *sum)
	}
	slices.SortFunc(all, func(a, b DeviceStats) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

type statsByName map[string]*DeviceStats

func (m statsByName) add(name string, s *DeviceStats) {
	if m[name] == nil {
		m[name] = new(DeviceStats)
	}
	m[name].add(s)
}

// PinnedMemory returns how much of its MemoryLimit the stack uses, and the limit.
func (s *Stack) PinnedMemory() (used, limit int64) { return s.pinned.used.Load(), s.pinned.limit }
