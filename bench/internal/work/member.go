package work

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

// A member is a client process of a crowd, with one connection to the server.
type member struct{ conn net.Conn }

// maxMemberMessage is the longest message of a member. The shortest is smallMessage.
const maxMemberMessage = 1 << 20

// An order has a member dial, if it names an address, and then make round trips.
type order struct {
	Contender, Address string `json:",omitzero"`
	Trips, Size        int    `json:",omitzero"`
}

// An outcome answers an order.
type outcome struct {
	Failed    string        `json:",omitzero"`
	Last      time.Duration // the time of the last round trip
	Transport string        // after the round trips
}

// PlayMember obeys a [Client] that started this process for its crowd. It returns
// when the channel ends, even if a server has left an order waiting for ever.
func PlayMember(parent *child.Channel) error {
	var m member
	for {
		o, err := child.Receive[order](parent)
		if err != nil {
			return err
		}
		// The parent has one order under way at a time.
		go func() { _ = child.Send(parent, m.obey(o)) }()
	}
}

func (m *member) obey(o order) outcome {
	if o.Address != "" {
		c, err := contender.Find(o.Contender)
		if err == nil {
			m.conn, err = c.Dial(o.Address)
		}
		if err == nil {
			err = sendOpening(m.conn, modeSizedEcho, maxMemberMessage)
		}
		if err != nil {
			return outcome{Failed: err.Error()}
		}
	}
	last, err := sizedRoundTrips(m.conn, o.Trips, o.Size)
	if err != nil {
		return outcome{Failed: err.Error()}
	}
	if o.Size > smallMessage {
		debug.FreeOSMemory() // the buffers of a thousand members come to gigabytes
	}
	return outcome{Last: last, Transport: rnet.TransportOf(m.conn).String()}
}

// sizedRoundTrips checks each echo, and returns the time of the last.
func sizedRoundTrips(conn net.Conn, trips, size int) (last time.Duration, err error) {
	message, reply := pattern(size), make([]byte, size)
	for range trips {
		binary.BigEndian.PutUint32(message, uint32(size))
		clear(reply)
		start := now()
		if err := exchange(conn, message, reply); err != nil {
			return 0, err
		}
		last = now() - start
		if !bytes.Equal(message, reply) {
			return 0, errWrongEcho
		}
	}
	return last, nil
}

var echoBuffers = sync.Pool{New: func() any { return new([maxMemberMessage]byte) }}

// sizedEcho returns messages that begin with their length. It holds no large
// buffer between them, which would count as the cost of an idle connection.
func sizedEcho(conn net.Conn) error {
	head := make([]byte, smallMessage)
	for {
		if _, err := io.ReadFull(conn, head); err != nil {
			return err
		}
		if err := echoRest(conn, head); err != nil {
			return err
		}
	}
}

func echoRest(conn net.Conn, head []byte) error {
	size := binary.BigEndian.Uint32(head)
	if size < smallMessage || size > maxMemberMessage {
		return fmt.Errorf("message size %d is outside %d to %d", size, smallMessage, maxMemberMessage)
	}
	message := head
	if size > smallMessage {
		buffer := echoBuffers.Get().(*[maxMemberMessage]byte)
		defer echoBuffers.Put(buffer)
		message = buffer[:size]
		if _, err := io.ReadFull(conn, message[copy(message, head):]); err != nil {
			return err
		}
	}
	_, err := conn.Write(message)
	return err
}

// tell gives a member an order, and waits for its outcome.
func tell(p *child.Process, o order) (result outcome, err error) {
	if err = child.Send(p.Channel, o); err == nil {
		result, err = child.Receive[outcome](p.Channel)
	}
	switch {
	case err != nil:
		return result, fmt.Errorf("a client process's control channel: %w", err)
	case result.Failed != "":
		return result, errors.New(result.Failed)
	}
	return result, nil
}
