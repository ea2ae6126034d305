package anchor

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rsock-go/rnet/internal/engine/failure"
)

// A noteKind starts a note. Notes go between the two ends on their newest path, and end with it.
type noteKind byte

const (
	// noteHold asks the peer to keep off the path, and for a cut if offset is not zero.
	noteHold noteKind = iota + 1
	// One of these answers it. The peer has stopped at a cut, its anchor's run has or
	// will get every byte, or its anchor has ended without them.
	noteHeld
	noteUncut
	noteEnded
	// noteResume names the offset of the next run, and brings count bytes from there on.
	noteResume
	// noteRelease undoes noteHold.
	noteRelease
	// noteGone says that the connection is plain TCP for good.
	noteGone
	// noteHeader says that its sender has begun a run, which may stay empty.
	noteHeader
)

const (
	noteSize = 1 + 1 + 4 + 8 + 8
	// maxReturned bounds the bytes that a reader gives back.
	maxReturned = 16 << 20
	// maxUnsentNotes is more than an honest peer can make this end owe it.
	maxUnsentNotes = 2 * maxReturned
)

type note struct {
	kind   noteKind
	marker byte
	// serial is that of the noteHold.
	serial uint32
	offset uint64
	// count is the cut's position, in noteHeld.
	count uint64
}

// notes holds what has yet to be sent, and the start of a note that has come.
type notes struct {
	out, in []byte
	// putOff is a noteHold that waits for a RawConn's function to stop writing.
	putOff note
}

// sendNote drops a note whose path has ended, which any step may have found. The next path starts afresh.
func (c *Conn) sendNote(n note, returned []byte) {
	if c.path == nil {
		return
	}
	b := binary.BigEndian.AppendUint32(append(c.notes.out, byte(n.kind), n.marker), n.serial)
	c.notes.out = append(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, n.offset), n.count), returned...)
	c.sendNotes()
}

func (c *Conn) sendNotes() {
	if out := &c.notes.out; len(*out) > 0 {
		if *out = (*out)[c.path.TryNote(*out):]; len(*out) == 0 {
			*out = nil
		}
	}
}

// takeNotes acts on those that are whole.
func (c *Conn) takeNotes() {
	c.notes.in = append(c.notes.in, c.path.TakeNotes()...)
	c.handover.holdLeft = handoverTimeout
	for len(c.notes.in) >= noteSize && c.anchor.fatal == nil {
		b := c.notes.in
		n := note{noteKind(b[0]), b[1], binary.BigEndian.Uint32(b[2:]), binary.BigEndian.Uint64(b[6:]), binary.BigEndian.Uint64(b[14:])}
		var length uint64
		if n.kind == noteResume {
			length = n.count
		}
		var err error
		switch {
		case length > maxReturned:
			err = fmt.Errorf("%d bytes given back, over the limit of %d", length, maxReturned)
		case len(c.notes.out) > maxUnsentNotes:
			err = errors.New("flood of notes")
		case uint64(len(b)) < noteSize+length:
			return
		default:
			c.notes.in = b[noteSize+length:]
			err = c.takeNote(n, b[noteSize:][:length])
		}
		if err != nil {
			c.fail(&failure.ProtocolError{Err: err})
		}
	}
	if len(c.notes.in) == 0 || c.anchor.fatal != nil {
		c.notes.in = nil
	}
}

func (c *Conn) takeNote(n note, returned []byte) error {
	switch n.kind {
	case noteHold:
		c.hold(n)
	case noteHeld, noteUncut, noteEnded:
		if r := c.handover.request; r != nil && n.serial == c.handover.serial {
			r.answer = n
		}
	case noteResume:
		return c.resume(n, returned)
	case noteRelease:
		c.handover.barred, c.notes.putOff = false, note{}
		c.out.Release()
	case noteGone:
		c.peerDetached()
	case noteHeader:
		c.expectHeader()
	default:
		return fmt.Errorf("unknown note %d", n.kind)
	}
	return nil
}
