package anchor

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
)

// This is the incoming half of Detach. Each step leaves a connection that can go on.

// minRoom is what any socket takes before it is read.
const minRoom = 32 << 10

var (
	errPeerEnded = errors.New("bytes have arrived outside kernel TCP, and the peer can no longer send them again")
	errTooMany   = fmt.Errorf("more than %d MiB have arrived unread", maxReturned>>20)
)

// reclaim takes the next steps, and reports whether the socket holds exactly the unread stream.
func (c *Conn) reclaim(r *request) (exact bool, err error) {
	in := &c.in
	answered := r.answer.kind != 0
	r.promised = r.promised || r.answer.kind == noteHeld || r.answer.kind == noteUncut
	// Only the oldest path is ever invited.
	pathIsQuiet := len(c.paths) == 0 || !in.Invited() || answered && c.paths[0] == r.path || c.paths[0].Ended()
	// A peer that is held waits for its word, whatever the socket has by now.
	if r.answer.kind == noteHeld && r.headerEnd == 0 && pathIsQuiet && c.path == r.path {
		return false, c.giveBack(r)
	} else if pathIsQuiet && c.socketIsExact(r) {
		return true, nil
	}
	inHand := in.hasInHand()
	switch {
	case c.path == nil && pathIsQuiet && (c.anchor.hungUp || inHand && c.handover.over()):
		return false, errPeerEnded
	case c.path == nil:
		c.wantPath()
	case c.path != r.path:
		c.askForHold(r, inHand)
	case !answered || !pathIsQuiet:
	case r.answer.kind == noteHeld && in.Position() < r.headerEnd && !c.anchor.finished:
	case r.answer.kind == noteHeld && inHand:
		return false, errNoHandover
	case r.answer.kind == noteUncut && !r.wantsCut && (inHand || !in.CanRewind(0)):
		c.askForHold(r, true)
	case inHand || c.anchor.hungUp:
		return false, errPeerEnded
	}
	return false, nil
}

func (c *Conn) askForHold(r *request, wantsCut bool) {
	c.handover.serial++
	r.path, r.wantsCut, r.answer, r.headerEnd = c.path, wantsCut, note{}, 0
	asked := note{kind: noteHold, serial: c.handover.serial}
	if wantsCut {
		asked.offset = 1
	}
	c.sendNote(asked, nil)
}

// giveBack takes in all that the peer has sent, and then has it resume where the program is.
func (c *Conn) giveBack(r *request) error {
	in, held := &c.in, r.answer
	c.anchor.readable = true
	err := c.gather(maxReturned + 1)
	switch {
	case len(in.again) > maxReturned:
		return errTooMany
	case errors.Is(err, io.EOF): // of the path, so the anchor has only duplicates
		_, _ = c.lookAhead(held.count)
	case err != nil:
		return err
	}
	switch {
	case in.Position() > held.count || c.anchor.finished:
		return errNoHandover
	case in.Position() < held.count || in.Offset() < held.offset:
		return nil
	}
	if err := in.AddCut(rules.Cut{Position: held.count, Marker: held.marker}); err != nil {
		return err
	}
	offset := in.Offset() - uint64(len(in.again))
	returned := in.again[:held.offset-min(offset, held.offset)]
	r.headerEnd = held.count + rules.HeaderSize
	if len(returned) > minRoom { // or they wait at the peer, whose Write has long returned
		c.socket.MakeRoom(2 * len(returned))
	}
	c.sendNote(note{kind: noteResume, serial: held.serial, offset: offset, count: uint64(len(returned))}, returned)
	return nil
}

// socketIsExact drops what it can of ours from the socket's front. No cut is on its way.
func (c *Conn) socketIsExact(r *request) bool {
	in := &c.in
	if !in.engaged {
		return !in.hasInHand()
	}
	c.look()
	promised := r.promised || !in.hadCut
	if !promised || !c.dropInHand() {
		limit := uint64(math.MaxUint64)
		if len(in.again) > 0 { // the bytes after the header are to take their place
			limit = r.headerEnd
		}
		from, end := c.lookAhead(limit)
		if !promised || !c.dropInHand() {
			_, front := c.look()
			drained := !from.ready && !in.hasInHand() && front != rules.FrontSeek && front != rules.FrontBytes
			return drained && (in.Plain() || errors.Is(end, io.EOF) && c.anchor.finished)
		}
	}
	for !in.Plain() && c.skipInSocket(math.MaxUint64, func() bool { return true }) {
	}
	return in.Plain()
}

// dropInHand forgets the bytes that have been taken from the carriers, if the anchor will bring them again.
func (c *Conn) dropInHand() bool {
	in := &c.in
	if len(in.stash) > 0 || !in.CanRewind(len(in.again)) {
		return false
	}
	in.Rewind(len(in.again))
	c.counts.duplicates += uint64(len(in.again))
	in.again = nil
	return true
}

// lookAhead is nextSource, but takes from the socket only headers and duplicates,
// and those only up to a position.
func (c *Conn) lookAhead(limit uint64) (from source, err error) {
	// The path may have brought something since the last look.
	anchorIsNext := func() bool {
		_, front := c.look()
		step, _ := c.in.Next(front, rules.AnchorReadable)
		return step == rules.ReadAnchor || step == rules.EOF
	}
	for more := true; more; {
		finished := c.anchor.finished
		c.anchor.readable = false
		from, err = c.nextSource()
		switch c.anchor.readable = true; {
		case from.ready || c.anchor.closed:
			more = false
		case len(c.in.stash) > 0: // behind the path's FIN
			more = len(c.readAnchor()) == 0
		default:
			more = c.skipInSocket(limit, anchorIsNext) || c.anchor.finished != finished
		}
	}
	return from, err
}

// skipInSocket drops the headers and duplicates at the socket's front, if mayScan
// agrees once they are there. It reports whether another call may drop more.
func (c *Conn) skipInSocket(limit uint64, mayScan func() bool) bool {
	in, a := &c.in, &c.anchor
	if in.Position() >= limit || a.finished || a.drained || a.closed {
		return false
	}
	block := buffers.GetBlock(buffers.MaxBlock)
	defer block.Free()
	n, err := c.socket.Peek(block.Bytes[:min(limit-in.Position(), buffers.MaxBlock)])
	if err != nil {
		c.noteReadError(err)
		return false
	} else if !mayScan() {
		return true
	}
	skip, data, _, err := in.Scan(block.Bytes[:n])
	if err != nil {
		c.fail(&failure.ProtocolError{Err: err})
		return false
	}
	if skip > 0 {
		_, _ = c.socket.Read(block.Bytes[:skip]) // they are there
	}
	return data == 0
}
