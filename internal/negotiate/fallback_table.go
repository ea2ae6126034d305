package negotiate

import (
	"maps"
	"net"
	"sync"
	"weak"
)

// minSweep is the least size at which a fallbackTable is swept.
const minSweep = 256

// fallbackByConn lets callers have the bare connection, and still ask for its reason.
var fallbackByConn fallbackTable

// A fallbackTable forgets the connections that have been collected each time that it has doubled.
//
// To add a weak pointer or a cleanup the runtime walks all those of a span, which a
// short connection feels. So there are no cleanups, and the key is the connection's own
// local address: a span holds a sixth as many of those as of connections.
type fallbackTable struct {
	unused  bool // set before any connection is made
	mu      sync.Mutex
	entries map[weak.Pointer[net.TCPAddr]]*Fallback
	sweepAt int
}

func keyOf(conn *net.TCPConn) weak.Pointer[net.TCPAddr] {
	local, _ := conn.LocalAddr().(*net.TCPAddr)
	return weak.Make(local)
}

func (t *fallbackTable) add(conn *net.TCPConn, why *Fallback) {
	if t.unused {
		return
	}
	key := keyOf(conn)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[weak.Pointer[net.TCPAddr]]*Fallback{}
	}
	if t.entries[key] = why; len(t.entries) >= t.sweepAt {
		maps.DeleteFunc(t.entries, func(key weak.Pointer[net.TCPAddr], _ *Fallback) bool { return key.Value() == nil })
		t.sweepAt = max(2*len(t.entries), minSweep)
	}
}

func (t *fallbackTable) find(conn *net.TCPConn) *Fallback {
	if conn == nil {
		return nil
	}
	key := keyOf(conn)
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entries[key]
}
