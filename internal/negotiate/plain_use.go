package negotiate

import (
	"net"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/internal/leaf/tcpinfo"
)

// PlainUse sums the process's connections that stay on kernel TCP for good.
type PlainUse struct {
	Open int
	// Sent and Received are the bytes that each had when it was last measured, and
	// Unmeasured counts those that closed before they ever were. None of them falls.
	Sent, Received, Unmeasured uint64
}

// plainMeter is the process's, as fallbackByConn is.
var plainMeter meter

// A meter sums the bytes of connections whose calls, Close among them, it never sees.
// It asks the kernel for each one's counts, and adds what they have grown by.
type meter struct {
	made atomic.Uint64

	mu sync.Mutex // never held during a system call
	// last has the connections that have been measured.
	last                 byConn[tcpinfo.Traffic]
	sum                  tcpinfo.Traffic
	measured, unmeasured uint64
}

// ReadPlainUse measures every such connection that is open.
func ReadPlainUse() PlainUse {
	m := &plainMeter
	var open int
	// Read first, so that a connection that is made meanwhile cannot pass for a closed one.
	unmeasured := int64(m.made.Load())
	for conn := range fallbackByConn.open {
		if open++; !m.measure(conn) {
			unmeasured--
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unmeasured = uint64(max(int64(m.unmeasured), unmeasured-int64(m.measured)))
	return PlainUse{open, m.sum.Written, m.sum.Arrived, m.unmeasured}
}

// CountBytes measures conn, if it is such a connection.
func CountBytes(conn net.Conn) {
	if tcp := plainConnOf(conn); fallbackByConn.find(tcp) != nil {
		plainMeter.measure(tcp)
	}
}

// measure reports false if the kernel cannot say, or conn is closed.
func (m *meter) measure(conn *net.TCPConn) bool {
	var now tcpinfo.Traffic
	var ok bool
	if control(conn, func(fd int) { now, ok = tcpinfo.Read(fd) }); !ok {
		return false
	}
	key := keyOf(conn)
	m.mu.Lock()
	defer m.mu.Unlock()
	last, known := m.last.entries[key]
	// A later measure may have overtaken this one.
	now.Written, now.Arrived = max(now.Written, last.Written), max(now.Arrived, last.Arrived)
	m.sum.Written += now.Written - last.Written
	m.sum.Arrived += now.Arrived - last.Arrived
	if !known {
		m.measured++
	}
	m.last.set(key, now)
	return true
}
