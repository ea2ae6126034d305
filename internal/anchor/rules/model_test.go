package rules

import (
	"encoding/binary"
	"fmt"
	"slices"
)

// The model is one direction of a connection: a real Sender and Receiver, two
// carriers that can fail at any step, and a program at each end.

// content is the stream. Neighbours are each other's markers, or alike.
var content = [...]byte{0x0f, 0xf0, 0xf0, 0x0f}

// limits bound one search.
type limits struct {
	// keeps is a path between hosts. Otherwise it is shared memory, where a message
	// that has arrived is acknowledged, and Write waits for that.
	keeps bool
	// size is the most bytes written, and paths the most paths.
	size, paths uint8
	// silences counts the times that the sender takes its path for silent.
	silences uint8
	// anchorFails allows the anchor's failure, and readerLeaves the reader's Close or exit.
	anchorFails, readerLeaves bool
}

type messageKind uint8

const (
	seekMessage messageKind = iota
	cutMessage
	byteMessage
	finMessage
)

type message struct {
	kind messageKind
	// number is a seek's offset or a cut's position, and value a byte or a marker.
	number, value uint8
}

// An inbox is a path at the receiving end.
type inbox struct {
	messages []message
	ended    bool
}

type fate uint8

const (
	running fate = iota
	// finished is CloseWrite or Close at the sender, and EOF at the reader.
	finished
	failed
	left
)

type world struct {
	sender   Sender
	receiver Receiver

	writer, reader fate
	// reading says that the reader has begun, which it need never do.
	reading bool
	// writing says that a Write has a byte to give, and blocked that it has given
	// the byte and not yet returned. counted is what Writes have returned.
	writing, blocked, timedOut bool
	written, counted, read     uint8

	// The sender's end of the newest path. given is the offset after the last byte,
	// of which the last unacknowledged are, and arrived of those at the peer.
	inFlight                       []message
	given, unacknowledged, arrived uint8
	gateOpen                       bool
	// cutOff says that the newest path delivers nothing more.
	cutOff, invitation bool
	inboxes            []inbox

	// The anchor holds bytes that the peer's kernel lacks, and then those that it has.
	sent, received      []byte
	finSent, finArrived bool
	anchorDead, noticed bool

	paths, silences uint8
}

// copyFrom makes w equal to other, in memory of its own.
func (w *world) copyFrom(other *world) {
	cuts, inFlight, sent, received, inboxes := w.receiver.cuts, w.inFlight, w.sent, w.received, w.inboxes
	*w = *other
	w.receiver.cuts, w.inFlight = append(cuts[:0], other.receiver.cuts...), append(inFlight[:0], other.inFlight...)
	w.sent, w.received = append(sent[:0], other.sent...), append(received[:0], other.received...)
	w.inboxes = slices.Grow(inboxes[:0], len(other.inboxes))[:len(other.inboxes)]
	for i, in := range other.inboxes {
		w.inboxes[i] = inbox{append(w.inboxes[i].messages[:0], in.messages...), in.ended}
	}
}

// forget drops what can no longer matter, so that worlds which differ only in that are one.
func (w *world) forget() {
	s := &w.sender
	if w.reader != running {
		w.receiver, w.received, w.read, w.finArrived, w.noticed = Receiver{}, w.received[:0], 0, false, false
		w.inboxes, w.counted, w.reading = w.inboxes[:0], 0, true
		clear(w.sent)
	}
	if w.anchorDead {
		clear(w.sent)
	}
	if w.cutOff {
		w.arrived = 0
	}
	if s.path == PathGone {
		s.invited, s.uninvited, s.pathFinished = false, false, false
	}
	if s.cut == uncut {
		s.marker = 0
	}
	if w.writer != running {
		w.timedOut = false
	}
	if w.writer == left {
		w.paths, w.silences, w.written = 0, 0, uint8(len(content))
	}
}

// appendKey encodes all of w.
func (w *world) appendKey(key []byte) []byte {
	s, r := &w.sender, &w.receiver
	var flags uint32
	for _, flag := range [...]bool{
		s.onPath, s.unsettled, s.exposed, s.invited, s.uninvited, s.pathFinished, s.ended, s.anchorFinished, s.anchorFailed,
		s.guarded, r.sought, r.invited, w.writing, w.blocked, w.gateOpen, w.cutOff, w.invitation, w.finSent, w.finArrived,
		w.anchorDead, w.noticed, w.timedOut, w.reading,
	} {
		if flags <<= 1; flag {
			flags++
		}
	}
	key = append(binary.BigEndian.AppendUint32(key, flags),
		byte(s.first), byte(s.accepted), byte(s.anchorNext), byte(s.position), byte(s.cut), s.marker, byte(s.path), s.headerLeft,
		byte(r.next), byte(r.pathNext), byte(r.position), byte(r.anchorNext), r.headerLeft,
		byte(w.writer), byte(w.reader), w.written, w.counted, w.read, w.given, w.unacknowledged, w.arrived, w.paths, w.silences,
		byte(len(r.cuts)), byte(len(w.sent)), byte(len(w.received)))
	key = append(append(append(key, s.header[HeaderSize-s.headerLeft:]...), w.sent...), w.received...)
	for _, cut := range r.cuts {
		key = append(key, byte(cut.Position), cut.Marker)
	}
	key = appendMessages(key, w.inFlight, false)
	for _, in := range w.inboxes {
		key = appendMessages(key, in.messages, in.ended)
	}
	return key
}

func appendMessages(key []byte, messages []message, ended bool) []byte {
	if key = append(key, byte(2*len(messages))); ended {
		key[len(key)-1]++
	}
	for _, m := range messages {
		key = append(key, byte(m.kind), m.number, m.value)
	}
	return key
}

// A violation is a broken promise.
type violation string

func violate(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

// An event is something that can happen to a world. happen reports whether it did.
type event struct {
	name string
	// fair says that it happens in the end if it can. The rest are faults and choices.
	fair   bool
	happen func(*world, limits) bool
}

var events = []event{
	{"the sender takes a step", true, func(w *world, _ limits) bool { return w.send(HeaderSize) }},
	{"the anchor takes part of a header", false, func(w *world, _ limits) bool {
		return w.sender.Next(w.writing) == WriteHeader && w.sender.headerLeft == 0 && w.send(1)
	}},
	{"the reader begins", false, func(w *world, _ limits) bool {
		ok := !w.reading
		w.reading = true
		w.receive()
		return ok
	}},
	{"the reader takes a step", true, func(w *world, _ limits) bool { return w.reading && w.receive() }},
	{"Write returns", true, (*world).returnFromWrite},
	{"the path delivers", true, (*world).deliverOnPath},
	{"the path acknowledges", true, func(w *world, l limits) bool {
		ok := l.keeps && w.arrived > 0 && !w.cutOff && w.sender.onPath
		if ok {
			w.arrived, w.unacknowledged = w.arrived-1, w.unacknowledged-1
		}
		return ok
	}},
	{"the path settles", true, func(w *world, _ limits) bool {
		ok := w.writer != left && w.sender.unsettled && w.unacknowledged == 0
		if ok {
			w.gateOpen = false
			w.sender.Settled(uint64(w.given))
		}
		return ok
	}},
	{"the path shows that it has delivered what was recalled", true, func(w *world, _ limits) bool {
		ok := !w.cutOff && !w.sender.onPath && !slices.ContainsFunc(w.inFlight, func(m message) bool { return m.kind == byteMessage })
		if w.sender.PathHasAll(); w.sender.onPath {
			w.given = uint8(w.sender.accepted)
		}
		return ok
	}},
	{"the invitation arrives", true, func(w *world, _ limits) bool {
		ok := w.invitation && !w.cutOff
		if ok {
			w.invitation = false
			w.sender.Invite()
		}
		return ok
	}},
	{"the anchor delivers", true, (*world).deliverOnAnchor},
	{"TCP acknowledges", false, func(w *world, _ limits) bool {
		w.sender.Delivered(len(w.sent))
		return true
	}},
	{"the sender finds its path gone", true, func(w *world, _ limits) bool {
		ok := w.cutOff && w.sender.path != PathGone
		w.sender.SetPath(PathGone)
		return ok
	}},
	{"the receiver finds its path gone", true, func(w *world, _ limits) bool {
		ok := w.cutOff && len(w.inboxes) > 0 && !w.inboxes[len(w.inboxes)-1].ended
		if ok {
			w.inboxes[len(w.inboxes)-1].ended = true
		}
		return ok
	}},
	{"the sender finds the anchor dead", true, func(w *world, _ limits) bool {
		w.sender.FailAnchor()
		return w.anchorDead
	}},
	{"the receiver finds the anchor dead", true, func(w *world, _ limits) bool {
		w.noticed = true
		return w.anchorDead
	}},
	{"the path answers again", true, func(w *world, _ limits) bool {
		ok := w.sender.path == PathSilent && !w.cutOff && !w.sender.onPath
		w.sender.SetPath(PathLive)
		return ok
	}},

	{"Write", false, func(w *world, l limits) bool {
		ok := w.writer == running && !w.writing && !w.blocked && w.written < l.size
		w.writing = true
		return ok
	}},
	{"Write times out", false, func(w *world, l limits) bool {
		ok := w.writer == running && (w.writing || w.blocked)
		w.timedOut = !l.keeps
		w.interruptWrite()
		return ok
	}},
	{"CloseWrite or Close", true, func(w *world, _ limits) bool {
		ok := w.writer == running
		w.writer, w.gateOpen = finished, false
		w.sender.End()
		w.interruptWrite()
		return ok
	}},
	{"the sender exits", false, (*world).exit},
	{"the reader closes or exits", false, func(w *world, l limits) bool {
		ok := l.readerLeaves && w.reader == running
		w.reader, w.anchorDead = left, true
		w.cutPath()
		return ok
	}},

	{"the path fails", false, func(w *world, _ limits) bool {
		ok := !w.cutOff
		w.cutPath()
		return ok
	}},
	{"the path seems silent", false, func(w *world, l limits) bool {
		ok := w.silences < l.silences && w.sender.path == PathLive && !w.sender.anchorFailed
		w.silences++
		w.sender.SetPath(PathSilent)
		return ok
	}},
	{"a new path joins", false, (*world).join},
	{"the anchor fails", false, func(w *world, l limits) bool {
		ok := l.anchorFails && !w.anchorDead
		w.anchorDead = true
		return ok
	}},
}

func (w *world) cutPath() { w.cutOff, w.inFlight, w.invitation = true, w.inFlight[:0], false }

func (w *world) join(l limits) bool {
	last := len(w.inboxes) - 1
	if w.paths == l.paths || w.sender.path != PathGone || w.sender.onPath || w.sender.Broken() ||
		w.writer == left || w.reader != running || w.noticed || last >= 0 && !w.inboxes[last].ended {
		return false
	}
	w.paths++
	w.cutOff, w.inboxes = false, append(w.inboxes, inbox{})
	w.sender.AddPath()
	return true
}

// interruptWrite ends a Write, which first sees to the guard.
func (w *world) interruptWrite() {
	w.sender.Interrupted()
	for w.sender.Next(false) == Recall {
		w.recall()
	}
	if w.sender.Next(false) == Guard {
		w.sender.SetGuard(true)
	}
	w.writing, w.blocked, w.counted = false, false, w.written
}

// returnFromWrite waits for the path on shared memory, and after a recall for the anchor.
func (w *world) returnFromWrite(l limits) bool {
	step := w.sender.Next(false)
	ok := w.blocked && step != Unguard && w.sender.Unsent() == 0 && (l.keeps || w.unacknowledged == 0 && !w.sender.guarded)
	w.blocked, w.counted = false, w.written
	return ok
}

func (w *world) exit(l limits) bool {
	if w.writer == left {
		return false
	}
	guarded := w.sender.guarded && !w.finSent
	if guarded && !l.keeps && w.writer == running && !w.writing && !w.blocked && !w.timedOut && !w.anchorDead {
		violate("on shared memory, an exit after whole Writes resets the connection")
	}
	w.cutPath()
	w.writer, w.writing, w.blocked, w.gateOpen, w.sender = left, false, false, false, Sender{}
	w.given, w.unacknowledged, w.arrived = 0, 0, 0
	w.anchorDead, w.finSent = w.anchorDead || guarded, true
	return true
}

func (w *world) post(m message) {
	if !w.cutOff {
		w.inFlight = append(w.inFlight, m)
	}
}

func (w *world) postByte() {
	w.post(message{kind: byteMessage, value: content[w.given]})
	w.given, w.unacknowledged = w.given+1, w.unacknowledged+1
}

func (w *world) accept() { w.written, w.writing, w.blocked = w.written+1, false, true }

func (w *world) recall() {
	w.sender.Recalled(uint64(w.given), int(w.unacknowledged))
	w.given, w.unacknowledged, w.arrived, w.gateOpen = 0, 0, 0, false
}

// send takes the sender's next step, with room on the anchor for so much of a header.
func (w *world) send(room int) bool {
	s := &w.sender
	if w.writer == left {
		return false
	}
	if w.writing && w.gateOpen { // a Write that bypasses the rules
		w.postByte()
		w.accept()
		return true
	}
	switch step := s.Next(w.writing); step {
	case Idle:
		return false
	case Recall:
		w.recall()
	case Guard, Unguard:
		s.SetGuard(step == Guard)
	case FinishAnchor:
		w.finSent = true
		s.FinishedAnchor()
	case Seek:
		w.given = uint8(s.First())
		w.post(message{kind: seekMessage, number: w.given})
		s.Sought()
	case ProposeCut:
		cut := s.NextCut(content[w.given])
		w.post(message{cutMessage, uint8(cut.Position), cut.Marker})
		if w.postByte(); s.Logged() == 0 {
			w.accept()
		}
		s.ProposedCut(cut, 1)
	case Resend:
		if s.Resendable() == 0 {
			violate("nothing to resend")
		}
		w.postByte()
		s.Resent(1)
	case WritePath:
		w.gateOpen = true
		s.OpenedPath()
	case FinishPath:
		w.post(message{kind: finMessage})
		s.FinishedPath()
	case WriteHeader:
		header := s.Header()
		header = header[:min(len(header), room)]
		w.sent = append(w.sent, header...)
		s.WroteHeader(len(header))
	case Flush:
		if s.Unsent() > s.Logged() {
			violate("the log lacks bytes that the anchor needs")
		}
		w.sent = append(w.sent, content[int(s.accepted)-s.Unsent()])
		s.Flushed(1)
	case WriteAnchor:
		w.sent = append(w.sent, content[w.written])
		w.accept()
		s.WroteAnchor(1)
	}
	return true
}

func (w *world) deliverOnPath(l limits) bool {
	if len(w.inFlight) == 0 {
		return false
	}
	m := w.inFlight[0]
	if w.inFlight = slices.Delete(w.inFlight, 0, 1); w.reader == running {
		in := &w.inboxes[len(w.inboxes)-1]
		in.messages = append(in.messages, m)
	}
	// A byte from before the last seek or recall is no longer waited for.
	behind := 0
	for _, later := range w.inFlight {
		if later.kind == byteMessage {
			behind++
		}
	}
	if m.kind == byteMessage && int(w.unacknowledged-w.arrived) > behind {
		if l.keeps {
			w.arrived++
		} else {
			w.unacknowledged--
		}
	}
	return true
}

// deliverOnAnchor moves one byte, or a header's offset.
func (w *world) deliverOnAnchor(limits) bool {
	switch {
	case w.anchorDead:
		return false
	case len(w.sent) > 0:
		n := 1
		if len(w.sent) >= offsetSize && [offsetSize - 1]byte(w.sent) == [offsetSize - 1]byte{} {
			n = offsetSize
		}
		w.received, w.sent = append(w.received, w.sent[:n]...), w.sent[n:]
		return true
	}
	w.finArrived = true
	return w.finSent
}

// look takes the cuts off the oldest path, as a reader does before every step.
func (w *world) look() (Front, AnchorState) {
	anchor := AnchorQuiet
	switch {
	case len(w.received) > 0:
		anchor = AnchorReadable
	case w.finArrived:
		anchor = AnchorFinished
	case w.noticed:
		anchor = AnchorFailed
	}
	if len(w.inboxes) == 0 {
		return NoPath, anchor
	}
	in := &w.inboxes[0]
	in.messages = slices.DeleteFunc(in.messages, func(m message) bool {
		return m.kind == cutMessage && w.receiver.AddCut(Cut{uint64(m.number), m.value}) == nil
	})
	switch {
	case len(in.messages) > 0:
		return [...]Front{seekMessage: FrontSeek, byteMessage: FrontBytes, finMessage: FrontFin}[in.messages[0].kind], anchor
	case in.ended:
		return FrontEnded, anchor
	}
	return FrontEmpty, anchor
}

func (w *world) receive() bool {
	r := &w.receiver
	if w.reader != running {
		return false
	}
	front, anchor := w.look()
	if front != NoPath && r.Invite(anchor) {
		w.invitation = len(w.inboxes) == 1 && !w.cutOff || w.invitation
		return true
	}
	step, err := r.Next(front, anchor)
	if err != nil {
		violate("an honest sender is blamed: %v", err)
	}
	switch step {
	case AwaitEither, AwaitAnchor:
		return false
	case TakeSeek:
		r.Seek(uint64(w.takeMessage().number))
	case SkipPath:
		w.takeMessage()
		r.TookPath(1)
	case ReadPath:
		w.deliver(w.takeMessage().value)
		r.TookPath(1)
	case DropPath:
		w.inboxes = w.inboxes[1:]
		r.DroppedPath()
	case ReadAnchor:
		w.readAnchor()
	case EOF:
		w.reader = finished
		if w.writer == running || w.read < w.counted {
			violate("EOF after %d bytes of %d", w.read, w.counted)
		}
	case Broken:
		w.reader = failed
	}
	return true
}

func (w *world) takeMessage() message {
	in := &w.inboxes[0]
	m := in.messages[0]
	in.messages = in.messages[1:]
	return m
}

func (w *world) readAnchor() {
	skip, data, _, err := w.receiver.Scan(w.received)
	if err != nil {
		violate("an honest sender is blamed: %v", err)
	}
	if w.received = w.received[skip:]; data > 0 {
		w.deliver(w.received[0])
		w.received = w.received[1:]
		w.receiver.TookAnchor(1)
	}
}

func (w *world) deliver(value byte) {
	if w.read >= w.written || value != content[w.read] || w.receiver.next != uint64(w.read) {
		violate("byte %d of %d is read as %#x", w.read, w.written, value)
	}
	w.read++
}

// checkAtRest judges a world in which nothing more is bound to happen.
func (w *world) checkAtRest(l limits) {
	pathLives := !w.cutOff
	switch {
	case !w.reading && l.keeps && pathLives && w.silences == 0 && !w.sender.pathFinished:
		violate("a closed sender must wait for its reader before the path has the end")
	case w.reading && w.reader == running:
		violate("the reader waits for ever")
	case w.reader == failed && !w.anchorDead:
		violate("the reader fails though the anchor lives")
	case w.reader == failed && l.keeps && pathLives:
		violate("the reader fails though the path lives")
	case w.writer == finished && w.sender.AtRisk() && !w.anchorDead:
		violate("Close waits for ever")
	case w.writer == finished && w.sender.AtRisk() && l.keeps && pathLives && w.sender.pathFinished:
		violate("Close waits though the path has delivered everything")
	}
}
