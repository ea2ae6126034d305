package work

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet"
)

// A mode is what the server does with a stream. The client opens each stream
// with a mode and a message size.
type mode byte

const (
	modeEcho        mode = iota // returns each message
	modeSink                    // counts bytes, and confirms them on request
	modeCheckedSink             // also compares them with the pattern
	modeReadingSink             // only counts the bytes of each Read
	modePeekingSink             // only counts the bytes of each Peek
	modeIdle                    // returns one message, then leaves the stream alone
	modeIdleReading             // returns one message, then blocks in Read
	modeStalled                 // never reads
	modeSizedEcho               // returns messages that begin with their length
)

const (
	openingSize = 5
	// confirmRequest is in no payload. Its sender then waits, so it is always the
	// last byte of a Read, and a sink need look at no other.
	confirmRequest = 0xff
	// patternPeriod is a prime, so that a lost or repeated buffer shows.
	patternPeriod = 251
	minSinkBuffer = 64 << 10
)

// pattern returns n bytes, of which the one at i is i%patternPeriod.
func pattern(n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte(i % patternPeriod)
	}
	return p
}

func sendOpening(conn net.Conn, m mode, size int) error {
	_, err := conn.Write(binary.BigEndian.AppendUint32([]byte{byte(m)}, uint32(size)))
	return err
}

var kept struct {
	sync.Mutex
	conns []net.Conn
}

// keep stops the garbage collector from closing a connection before the process ends.
func keep(conn net.Conn) {
	kept.Lock()
	defer kept.Unlock()
	kept.conns = append(kept.conns, conn)
}

func (c *Client) open(peer Peer, m mode, size int) (net.Conn, error) {
	conn, err := c.dial(peer)
	if err != nil {
		return nil, err
	}
	keep(conn)
	return conn, sendOpening(conn, m, size)
}

// exchange is one round trip.
func exchange(conn net.Conn, message, reply []byte) error {
	if _, err := conn.Write(message); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, reply)
	return err
}

// A sender writes to a sink.
type sender struct {
	conn    net.Conn
	message []byte
	sent    int64
}

func (s *sender) write() error {
	n, err := s.conn.Write(s.message)
	s.sent += int64(n)
	return err
}

func (s *sender) confirm() error {
	var reply [8]byte
	if err := exchange(s.conn, []byte{confirmRequest}, reply[:]); err != nil {
		return err
	}
	if received := int64(binary.BigEndian.Uint64(reply[:])); received != s.sent {
		return fmt.Errorf("sent %d bytes, but the receiver counted %d", s.sent, received)
	}
	return nil
}

func (s *sender) worker() *worker { return &worker{op: s.write, confirm: s.confirm} }

func serveStreams(s *Server, ln net.Listener) error { return s.accept(ln, s.handleStream) }

func (s *Server) handleStream(conn net.Conn) error {
	var opening [openingSize]byte
	if _, err := io.ReadFull(conn, opening[:]); err != nil {
		return err
	}
	m, size := mode(opening[0]), int(binary.BigEndian.Uint32(opening[1:]))
	if size < 1 || size > MaxSize {
		return fmt.Errorf("message size %d is outside 1 to %d", size, MaxSize)
	}
	switch m {
	case modeEcho:
		return echo(conn, make([]byte, size))
	case modeSizedEcho:
		return sizedEcho(conn)
	case modeSink:
		return sink(conn, make([]byte, max(size, minSinkBuffer)), nil)
	case modeCheckedSink:
		return sink(conn, make([]byte, minSinkBuffer), s.newCounter())
	case modeReadingSink:
		return readAndCount(conn, make([]byte, max(size, minSinkBuffer)), s.newCounter())
	case modePeekingSink:
		return peekAndCount(rnet.Lending(conn), s.newCounter())
	case modeIdle, modeIdleReading:
		keep(conn)
		err := echoOnce(conn, make([]byte, size))
		if err == nil && m == modeIdleReading {
			_, err = conn.Read(opening[:])
		}
		return err
	case modeStalled:
		keep(conn)
		return nil
	}
	return fmt.Errorf("unknown stream mode %d", m)
}

func echoOnce(conn net.Conn, buf []byte) error {
	if _, err := io.ReadFull(conn, buf); err != nil {
		return err
	}
	_, err := conn.Write(buf)
	return err
}

func echo(conn net.Conn, buf []byte) error {
	for {
		if err := echoOnce(conn, buf); err != nil {
			return err
		}
	}
}

var expected = sync.OnceValue(func() []byte { return pattern(minSinkBuffer + patternPeriod) })

func checkPattern(p []byte, offset int64) error {
	if !bytes.Equal(p, expected()[offset%patternPeriod:][:len(p)]) {
		return fmt.Errorf("wrong data in the %d bytes from offset %d", len(p), offset)
	}
	return nil
}

// sink compares the bytes with the pattern if it has somewhere to count them.
func sink(conn net.Conn, buf []byte, checked *atomic.Int64) error {
	var total int64
	for {
		n, err := conn.Read(buf)
		if err != nil {
			return err
		}
		asked := n > 0 && buf[n-1] == confirmRequest
		if asked {
			n--
		}
		if checked != nil {
			if err := checkPattern(buf[:n], total); err != nil {
				return err
			}
			checked.Add(int64(n))
		}
		total += int64(n)
		if asked {
			if _, err := conn.Write(binary.BigEndian.AppendUint64(buf[:0], uint64(total))); err != nil {
				return err
			}
		}
	}
}
