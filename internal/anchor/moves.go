package anchor

import (
	"log/slog"

	"github.com/rsock-go/rnet/internal/leaf/logging"
)

// A Cause is the class of a move.
type Cause uint8

// The causes, which package rnet documents. All but the last lead to the anchor.
const (
	// noCause is a move that is no news, such as one after the peer has closed.
	noCause Cause = iota
	CauseFailed
	CauseSilent
	CauseYielded
	CauseRestored
	causeCount
)

var causeNames = [causeCount]string{"", "failed", "silent", "yielded", "restored"}

func (c Cause) String() string { return causeNames[c] }

// movedToAnchor follows the program's bytes on the anchor. Only they make a move.
func (c *Conn) movedToAnchor() {
	h := &c.health
	if h.leaving && !c.peerHasGone() && !h.away {
		h.away = true
		c.countMove(h.cause, h.why)
	}
	h.leaving = false
}

// movedToPath does not count a direction's first move, which every connection makes.
func (c *Conn) movedToPath() {
	h := &c.health
	if h.away {
		c.countMove(CauseRestored, nil)
	}
	h.away, h.leaving = false, false
}

func (c *Conn) countMove(cause Cause, why error) {
	c.counts.moves++
	c.group.moves[cause].Add(1)
	c.counts.lastMove = cause.String()
	what, level := "connection moved to its path", slog.LevelInfo
	attrs := []slog.Attr{
		slog.String("transport", c.transport), slog.String("local", c.names.Local.String()),
		slog.String("remote", c.names.Remote.String()), slog.String("cause", cause.String()),
	}
	if why != nil {
		what, attrs = "connection moved to kernel TCP", append(attrs, slog.String("error", why.Error()))
		c.counts.lastMove += ": " + why.Error()
	}
	if cause == CauseFailed || cause == CauseSilent {
		level = slog.LevelWarn
	}
	logging.Later(level, what, attrs...)
}
