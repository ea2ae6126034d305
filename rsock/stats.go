package rsock

import (
	"maps"
	"slices"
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
	// Probes counts probes of the peer's device, for keepalive or to tell a silent path.
	Probes uint64 `json:"probes"`
	// BytesSpilled were moved out of registered memory to wait for a slow reader.
	BytesSpilled uint64 `json:"bytesSpilled"`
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
	// PeerPID and PeerUID are the process and the effective user at the other end of
	// shm, as they were when it listened or first dialed. Where they are not known,
	// as on RDMA or for a process outside this PID namespace, they are 0 and -1.
	PeerPID int `json:"peerPID"`
	PeerUID int `json:"peerUID"`
	// SendCredits and SendWindow are the messages and bytes that may be sent.
	SendCredits int `json:"sendCredits"`
	SendWindow  int `json:"sendWindow"`
	// RecvWindow is the size of the receive window, and Unread what waits in it.
	RecvWindow int `json:"recvWindow"`
	Unread     int `json:"unread"`
	// Undelivered counts the written bytes that this process still holds for the peer.
	Undelivered int `json:"undelivered"`
	// Carrier is what this end's writes last took: Network, or "tcp".
	Carrier string `json:"carrier"`
	// The rest are for network tcp. The bytes are those that kernel TCP carried.
	TCPBytesSent     uint64 `json:"tcpBytesSent"`
	TCPBytesReceived uint64 `json:"tcpBytesReceived"`
	// Moves counts the times that this end's writes left the path or came back to
	// it, and LastMove gives the cause of the last.
	Moves    uint64 `json:"moves"`
	LastMove string `json:"lastMove,omitempty"`
}

// Stats returns the connection's counters and state. It works after Close too.
func (c *Conn) Stats() ConnStats {
	s, peer := c.engine().Stats(), c.engine().Peer()
	return ConnStats{
		Counters: Counters(s.Counters), Network: c.Network(), Device: s.Device, Port: s.Port,
		Local: c.LocalAddr().String(), Remote: c.RemoteAddr().String(), Started: s.Started,
		QP: s.QP, State: s.State, MTU: s.MTU, PeerQP: s.PeerQP, PeerPID: peer.PID, PeerUID: peer.UID,
		SendCredits: s.SendCredits, SendWindow: s.SendWindow, RecvWindow: s.RecvWindow, Unread: s.Unread, Undelivered: s.Undelivered, Carrier: c.Network(),
	}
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

// Stats returns an entry for each name of a device that the stack has used.
func (s *Stack) Stats() (all []DeviceStats) {
	sums := s.engine().Stats()
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		d := sums[name]
		all = append(all, DeviceStats{
			Counters: Counters(d.Counters), Network: s.engine().Network(), Name: name,
			FailedCompletions: d.FailedCompletions, Interrupts: d.Interrupts, SRQLimits: d.SRQLimits, Conns: d.Conns, CQs: d.CQs,
			SendPoolBytes: d.SendPool.Bytes, SendPoolInUse: d.SendPool.InUse, RecvPoolBytes: d.RecvPool.Bytes, RecvPoolInUse: d.RecvPool.InUse,
		})
	}
	return all
}

// PinnedMemory returns how much of its MemoryLimit the stack uses, and the limit.
func (s *Stack) PinnedMemory() (used, limit int64) {
	pinned := s.engine().Pinned()
	return pinned.Used(), pinned.Limit()
}
