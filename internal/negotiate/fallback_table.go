package negotiate

import (
	"maps"
	"net"
	"slices"
	"sync"
	"unsafe"
	"weak"

	"github.com/rsock-go/rnet/internal/leaf/tcpinfo"
)

// minSweep is the least size at which a byConn is swept.
const minSweep = 256

// fallbackByConn lets callers have the bare connection, and still ask for its reason.
var fallbackByConn fallbackTable

// A fallbackTable has the reason of each connection.
//
// To add a weak pointer or a cleanup the runtime walks all those of a span, which a
// short connection feels. So there are no cleanups, and the key is the connection's
// innards: a span holds a sixteenth as many of those as of connections.
type fallbackTable struct {
	unused bool // set before any connection is made
	mu     sync.Mutex
	byConn[*Fallback]
}

// A byConn keeps no connection alive, and forgets those that have been collected each time that it has doubled.
type byConn[V tcpinfo.Traffic | *Fallback] struct {
	entries map[weak.Pointer[innards]]V
	sweepAt int
}

func (b *byConn[V]) set(key weak.Pointer[innards], value V) {
	if b.entries == nil {
		b.entries = map[weak.Pointer[innards]]V{}
	}
	if b.entries[key] = value; len(b.entries) >= b.sweepAt {
		maps.DeleteFunc(b.entries, func(key weak.Pointer[innards], _ V) bool { return key.Value() == nil })
		b.sweepAt = max(2*len(b.entries), minSweep)
	}
}

// innards stands for package net's netFD. A net.TCPConn is a pointer to one, and nothing else.
type innards byte

var _ [unsafe.Sizeof(net.TCPConn{})]byte = [unsafe.Sizeof(new(innards))]byte{}

func keyOf(conn *net.TCPConn) weak.Pointer[innards] {
	return weak.Make(*(**innards)(unsafe.Pointer(conn)))
}

// connOf returns a twin of the connection that key was made of, or nil if that has been collected.
func connOf(key weak.Pointer[innards]) *net.TCPConn {
	if fd := key.Value(); fd != nil {
		return (*net.TCPConn)(unsafe.Pointer(&fd))
	}
	return nil
}

func (t *fallbackTable) add(conn *net.TCPConn, why *Fallback) {
	if t.unused {
		return
	}
	key := keyOf(conn)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.set(key, why)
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

// open iterates, in no order and with no lock held, over the connections that are not
// closed. Each is a twin of the program's, which may close it at any time.
func (t *fallbackTable) open(yield func(*net.TCPConn) bool) {
	t.mu.Lock()
	keys := slices.AppendSeq(make([]weak.Pointer[innards], 0, len(t.entries)), maps.Keys(t.entries))
	t.mu.Unlock()
	for _, key := range keys {
		conn, open := connOf(key), false
		if conn != nil {
			control(conn, func(int) { open = true })
		}
		if open && !yield(conn) {
			return
		}
	}
}
