package rules

import "errors"

// maxCuts is how many cuts may wait for the anchor to reach them before the
// reader stops inviting. Only an anchor that delivers nothing lets them pile up.
const maxCuts = 64

// These end a connection.
var (
	ErrGap      = errors.New("bytes are missing that no carrier can bring")
	ErrNoSeek   = errors.New("the peer used a path without naming an offset")
	ErrManyCuts = errors.New("the peer proposed too many cuts")
)

// A Front is what comes next on the oldest path that the reader has not dropped.
type Front uint8

// The fronts.
const (
	NoPath Front = iota
	FrontEmpty
	FrontSeek
	FrontBytes
	FrontFin
	// FrontEnded is a path that will bring nothing more.
	FrontEnded
)

// An AnchorState is what comes next on the anchor.
type AnchorState uint8

// The states.
const (
	AnchorQuiet AnchorState = iota
	AnchorReadable
	AnchorFinished
	AnchorFailed
)

// A ReceiveStep is what a reader is to do next.
type ReceiveStep uint8

const (
	// AwaitEither and AwaitAnchor wait for a carrier to bring something.
	AwaitEither ReceiveStep = iota
	AwaitAnchor
	// TakeSeek removes the path's seek: Seek.
	TakeSeek
	// SkipPath drops up to Duplicates bytes, and ReadPath gives bytes to the program: TookPath.
	SkipPath
	ReadPath
	// DropPath goes on to the next path: DroppedPath.
	DropPath
	// ReadAnchor gives Scan the anchor's bytes, and the program its data: TookAnchor.
	ReadAnchor
	// EOF and Broken end the stream: whole, or with the anchor's error.
	EOF
	Broken
)

// A Receiver is the incoming half of a connection. The zero value works.
//
// Before it is shown anything that the anchor brought, its caller looks at the
// path and passes on the cuts there: the sender may have counted on them.
type Receiver struct {
	// next is the offset that the program reads next.
	next uint64

	// pathNext is the offset of the path's next byte, once it has had a seek.
	pathNext uint64
	sought   bool
	// invited says that the path has had an invitation since its last seek.
	invited bool

	// position counts the anchor's bytes, and anchorNext is the offset of the next.
	position, anchorNext uint64
	headerLeft           uint8
	cuts                 []Cut
}

// Next returns the next step. The path comes first, since a later run on the
// anchor starts after the bytes that it has acknowledged.
func (r *Receiver) Next(front Front, anchor AnchorState) (ReceiveStep, error) {
	// behind says that the path's bytes follow some that only the anchor has.
	behind := r.sought && r.pathNext > r.next
	switch {
	case front == FrontSeek:
		return TakeSeek, nil
	case front == FrontEnded:
		return DropPath, nil
	case (front == FrontBytes || front == FrontFin) && !r.sought:
		return Broken, ErrNoSeek
	case front == FrontBytes && r.pathNext < r.next:
		return SkipPath, nil
	case front == FrontBytes && !behind:
		return ReadPath, nil
	case front == FrontFin && !behind:
		return EOF, nil
	case anchor == AnchorReadable:
		return ReadAnchor, nil
	case anchor == AnchorFinished && (behind || r.headerLeft == 0 && r.anchorNext > r.next):
		return Broken, ErrGap
	case anchor == AnchorFinished:
		return EOF, nil
	case anchor == AnchorFailed && (behind || front == NoPath):
		return Broken, nil
	case front == FrontEmpty:
		return AwaitEither, nil
	}
	return AwaitAnchor, nil
}

// Invite reports whether a Read must now invite the sender onto the path.
func (r *Receiver) Invite(anchor AnchorState) bool {
	due := !r.invited && (len(r.cuts) < maxCuts || anchor == AnchorFailed)
	r.invited = r.invited || due
	return due
}

// Seek takes the offset of the path's next byte.
func (r *Receiver) Seek(offset uint64) { r.pathNext, r.sought, r.invited = offset, true, false }

// Sought reports whether the sender has used this path.
func (r *Receiver) Sought() bool { return r.sought }

// AddCut takes a cut that the sender has proposed.
func (r *Receiver) AddCut(cut Cut) error {
	if len(r.cuts) >= 2*maxCuts {
		return ErrManyCuts
	}
	r.cuts = append(r.cuts, cut)
	return nil
}

// Duplicates is how many of the path's next bytes the program has had.
func (r *Receiver) Duplicates() uint64 { return r.next - r.pathNext }

// AnchorLags reports whether the anchor is sure to bring bytes that the program has
// had, or will have had after step. Up to its cut, a run repeats what the path brings.
func (r *Receiver) AnchorLags(step ReceiveStep) bool {
	atCut := len(r.cuts) > 0 && r.cuts[len(r.cuts)-1].Position <= r.position
	return r.headerLeft > 0 || !atCut && (r.anchorNext < r.next || step == ReadPath)
}

func (r *Receiver) TookPath(n int) {
	r.pathNext += uint64(n)
	r.next = max(r.next, r.pathNext)
}

func (r *Receiver) DroppedPath() { r.pathNext, r.sought, r.invited = 0, false, false }

// Scan takes the headers and duplicates at the start of b, the anchor's next
// bytes. It returns their count, and that of the data which follows them.
// newRun says that a header ended among them.
func (r *Receiver) Scan(b []byte) (skip, data int, newRun bool, err error) {
	for skip < len(b) {
		n := uint64(1)
		switch {
		case r.headerLeft > 0:
			r.anchorNext, r.headerLeft = r.anchorNext<<8|uint64(b[skip]), r.headerLeft-1
			newRun = newRun || r.headerLeft == 0
		case len(r.cuts) > 0 && r.cuts[0].Position <= r.position:
			cut := r.cuts[0]
			if r.cuts = r.cuts[1:]; cut != (Cut{r.position, b[skip]}) {
				continue
			}
			r.headerLeft = offsetSize
		case r.anchorNext > r.next:
			return skip, 0, newRun, ErrGap
		default:
			if n = uint64(len(b) - skip); len(r.cuts) > 0 {
				n = min(n, r.cuts[0].Position-r.position)
			}
			if r.anchorNext == r.next {
				return skip, int(n), newRun, nil
			}
			n = min(n, r.next-r.anchorNext)
			r.anchorNext += n
		}
		r.position += n
		skip += int(n)
	}
	return skip, 0, newRun, nil
}

// TookAnchor says that the program has had n of the bytes that Scan called data.
func (r *Receiver) TookAnchor(n int) {
	r.position += uint64(n)
	r.anchorNext += uint64(n)
	r.next = r.anchorNext
}
