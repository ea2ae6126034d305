package anchor

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// gatherStep is the least room that gather makes for a path's bytes.
const gatherStep = 4 << 10

var errPathLost = fmt.Errorf("%w: the path has lost bytes", syscall.ECONNRESET)

// incoming is the receiver's rules, and the bytes that wait outside its carriers.
type incoming struct {
	rules.Receiver
	// direct is the path that has the next byte, or last had it.
	direct *stream.Stream
	// stash has been read from the anchor, into block.
	stash []byte
	block *buffers.Block
	// want is the length of the Read under way, or zero.
	want int
	// again has been taken from the carriers: for the program, which has put it back, or ahead of it.
	again []byte
	lent  recvLoan
	// engaged says that the reader has looked at a path. Until then the anchor has the whole stream.
	engaged bool
	// waited says that a Read has found nothing, and hadCut that some path has brought a cut.
	waited, hadCut bool
	// anchorLags is AnchorLags at the last step, for calls that hold only c.mu.
	anchorLags bool
	raw        rawReader
}

// hasInHand reports whether bytes wait outside the carriers.
func (in *incoming) hasInHand() bool { return len(in.again)+len(in.stash) > 0 }

// A source is where the next bytes are: on a path, or else in data. With neither,
// the reader is to wait on the path if there is one, and on c.readable if not.
type source struct {
	path  *stream.Stream
	data  []byte
	ready bool
}

// findSource is nextSource, but for bytes that come first since they were put back.
func (c *Conn) findSource() (source, error) {
	if len(c.in.again) > 0 {
		return source{data: c.in.again, ready: true}, nil
	}
	return c.nextSource()
}

// nextSource takes the receiver's steps until it has bytes, an end, or a wait.
// The caller holds c.readers and c.mu.
func (c *Conn) nextSource() (source, error) {
	in := &c.in
	for {
		path, front := c.look()
		anchor := c.anchorFront()
		if path != nil && !c.closing.closed && c.handover.request == nil && in.Invite(anchor) {
			path.Invite()
		}
		step, err := in.Next(front, anchor)
		in.anchorLags = in.AnchorLags(step)
		switch step {
		case rules.AwaitEither:
			return source{path: path}, nil
		case rules.AwaitAnchor:
			return source{}, nil
		case rules.TakeSeek:
			in.Seek(path.TakeSeek())
		case rules.SkipPath:
			n := path.Skip(in.Duplicates())
			in.TookPath(n)
			c.counts.duplicates += uint64(n)
		case rules.ReadPath:
			return source{path: path, ready: true}, nil
		case rules.DropPath:
			c.dropPath(0)
			in.DroppedPath()
		case rules.ReadAnchor:
			if data := c.readAnchor(); len(data) > 0 {
				return source{data: data, ready: true}, nil
			}
		case rules.EOF:
			return source{}, io.EOF
		case rules.Broken:
			if err != nil {
				c.fail(&failure.ProtocolError{Err: err})
			}
			return source{}, c.brokenError("read")
		}
	}
}

// look returns the oldest path and its front, and takes the cuts there.
func (c *Conn) look() (*stream.Stream, rules.Front) {
	if len(c.paths) == 0 && c.expectsPath() {
		return nil, rules.FrontEmpty
	} else if len(c.paths) == 0 || !c.in.engaged && !c.engage() {
		return nil, rules.NoPath
	}
	path := c.paths[0]
	front := path.Look()
	for _, cut := range front.Cuts {
		c.in.hadCut = true
		if err := c.in.AddCut(rules.Cut(cut)); err != nil {
			c.fail(&failure.ProtocolError{Err: err})
		}
	}
	if front.Lost && c.anchor.fatal == nil && !c.closing.done { // by then this end has cut it short
		c.fail(lossOf(path.Status()))
	}
	switch {
	case front.Seek:
		return path, rules.FrontSeek
	case front.Bytes:
		return path, rules.FrontBytes
	case front.Fin:
		return path, rules.FrontFin
	case front.Ended:
		return path, rules.FrontEnded
	}
	return path, rules.FrontEmpty
}

func (c *Conn) anchorFront() rules.AnchorState {
	switch a := &c.anchor; {
	case a.closed:
		return rules.AnchorFailed
	case len(c.in.stash) > 0:
		return rules.AnchorReadable
	case a.finished:
		return rules.AnchorFinished
	case a.drained:
		return rules.AnchorFailed
	case a.readable:
		return rules.AnchorReadable
	}
	return rules.AnchorQuiet
}

// readAnchor returns the data at the front of the stash. What it has only just
// put there has to wait for another look at the path.
func (c *Conn) readAnchor() (data []byte) {
	in := &c.in
	if len(in.stash) == 0 {
		c.fillStash()
		return nil
	}
	skip, n, newRun, err := in.Scan(in.stash)
	if err != nil {
		c.fail(&failure.ProtocolError{Err: err})
		return nil
	}
	if newRun && in.Sought() {
		c.peerLeftPath()
	}
	c.dropStashed(skip)
	return in.stash[:n]
}

func (c *Conn) fillStash() {
	in, a := &c.in, &c.anchor
	in.block = buffers.GetBlock(buffers.MaxBlock)
	room := in.block.Bytes
	if in.want > 0 && in.Plain() { // the rest stays where the descriptor shows it
		room = room[:min(len(room), in.want)]
	}
	n, err := c.socket.Read(room)
	in.stash = room[:n]
	c.counts.anchorTaken += uint64(n)
	if c.dropStashed(0); err != nil {
		c.noteReadError(err)
		return
	}
	// A short read has emptied the socket, and more bytes bring another event.
	a.readable = n == len(room) || a.hungUp
	c.wantPath()
	c.doubtPath()
}

func (c *Conn) noteReadError(err error) {
	switch a := &c.anchor; {
	case errors.Is(err, ErrWouldBlock):
		a.readable = false
	case errors.Is(err, io.EOF) && (a.err == nil || errors.Is(a.err, syscall.EPIPE)):
		a.finished, a.hungUp = true, true // EPIPE is a reset that followed the FIN
	default:
		a.drained = true
		c.failAnchor(err)
		c.advance()
	}
}

func (c *Conn) dropStashed(n int) {
	in := &c.in
	if in.stash = in.stash[n:]; len(in.stash) == 0 && in.block != nil {
		in.block.Free()
		in.stash, in.block = nil, nil
	}
}

// took consumes n bytes of a source's data.
func (c *Conn) took(n int) {
	if in := &c.in; len(in.again) == 0 {
		c.tookStashed(n)
	} else if in.again = in.again[n:]; len(in.again) == 0 {
		in.again = nil
	}
}

func (c *Conn) tookStashed(n int) {
	if n > 0 {
		c.in.TookAnchor(n)
		c.dropStashed(n)
		c.counts.anchorReceived += uint64(n)
	}
}

// gather moves what has arrived to the end of in.again, until that has limit bytes.
// Its error is the end of the stream, which follows them.
func (c *Conn) gather(limit int) error {
	in := &c.in
	for in.direct = nil; len(in.again) < limit; {
		from, err := c.nextSource()
		if !from.ready {
			return err
		}
		if from.path == nil {
			in.again = append(in.again, from.data...)
			c.tookStashed(len(from.data))
			continue
		}
		in.again = slices.Grow(in.again, gatherStep)
		n := from.path.Take(in.again[len(in.again):cap(in.again)])
		in.again = in.again[:len(in.again)+n]
		in.TookPath(n)
	}
	return nil
}

// dropPath forgets one of c.paths that has ended.
func (c *Conn) dropPath(i int) {
	path := c.paths[i]
	if path == c.path {
		c.advance()
	}
	if status := path.Status(); status.Lost && !c.closing.done {
		c.fail(lossOf(status))
	}
	path.Leave()
	c.forgetPath(i)
}

func (c *Conn) forgetPath(i int) {
	path := c.paths[i]
	counters := path.Stats().Counters
	counters.BytesReceived, _ = path.Intake() // Close may have dropped the rest
	c.counts.past.Add(counters)
	c.paths = slices.Delete(c.paths, i, i+1)
}

// lossOf returns the error of a connection whose path has lost bytes.
func lossOf(status stream.Status) error {
	if errors.Is(status.Cause, syscall.EPROTO) {
		return status.Cause
	}
	return errPathLost
}
