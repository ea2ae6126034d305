package anchor

import (
	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// copyBuffers are a connection's [relay.Buffers]: those of the path that last served.
type copyBuffers struct{ *Conn }

func (c copyBuffers) Reserve(wait bool) relay.Room {
	if wait {
		c.writers.Lock()
	} else if !c.writers.TryLock() {
		return nil
	}
	defer c.writers.Unlock()
	if c.direct != nil {
		if room := c.direct.ReserveTied(wait); room != nil {
			return pathRoom{room, c.Conn}
		}
	}
	return nil
}

type pathRoom struct {
	*stream.Room
	conn *Conn
}

func (r pathRoom) Send(n int) (int, error) {
	r.conn.writers.Lock()
	defer r.conn.writers.Unlock()
	n, err := r.conn.confirm(r.SendTied(n, r.conn.write))
	return n, r.conn.names.WriteError(err)
}

func (c copyBuffers) AwaitBytes() int {
	c.readers.Lock()
	defer c.readers.Unlock()
	if c.in.direct == nil {
		return 0
	}
	n, err := c.in.direct.AwaitTied()
	if err != nil {
		c.in.direct = nil // a path diverts only once
	}
	return n
}

func (c copyBuffers) Take() relay.Taken {
	if !c.readers.TryLock() {
		return nil
	}
	defer c.readers.Unlock()
	if c.in.direct == nil {
		return nil
	}
	taken, n := c.in.direct.TakeTied()
	c.in.TookPath(n)
	return taken
}
