package anchor_test

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

func header(marker byte, offset uint64) []byte {
	return binary.BigEndian.AppendUint64([]byte{marker}, offset)
}

const hold, resume, headerNote = 1, 5, 8

func note(kind byte, offset, count uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64([]byte{kind, 0, 0, 0, 0, 1}, offset), count)
}

func TestMalformedPeerEndsItsConnectionOnly(t *testing.T) {
	cut := func(r *rig, peer rawPeer, cut stream.Cut) {
		r.await("room for a cut", func() bool { return peer.path.ProposeCut(cut, []byte("a")) == 1 })
	}
	for name, c := range map[string]struct {
		play func(*rig, rawPeer, *anchor.Handle)
		want string
	}{
		"bytes with no seek": {func(_ *rig, peer rawPeer, _ *anchor.Handle) { peer.path.TryWrite([]byte("a")) }, rules.ErrNoSeek.Error()},
		"FIN with no seek":   {func(_ *rig, peer rawPeer, _ *anchor.Handle) { _ = peer.path.CloseWrite() }, rules.ErrNoSeek.Error()},
		"seek past the end": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			peer.path.Seek(math.MaxUint64)
			peer.path.TryWrite([]byte("abc"))
			r.await("the bytes", func() bool { return anchor.ConnOf(h).Stats().SegmentsReceived > 0 })
			_ = peer.socket.CloseWrite()
		}, rules.ErrGap.Error()},
		"header past the end": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			peer.path.Seek(0)
			cut(r, peer, stream.Cut{Marker: 'M'})
			r.expect(h, []byte("a"))
			r.write(peer.socket, append(header('M', 2), 'c'))
		}, rules.ErrGap.Error()},
		"header past the end, and FIN": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			peer.path.Seek(0)
			cut(r, peer, stream.Cut{Marker: 'M'})
			r.expect(h, []byte("a"))
			r.write(peer.socket, header('M', 2))
			_ = peer.socket.CloseWrite()
		}, rules.ErrGap.Error()},
		"a second fault, which does not replace the first": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			peer.path.TryWrite([]byte("a")) // only a Read finds that no seek came before it
			r.await("the path's end", func() bool { return !peer.path.Seek(0) && !anchor.ConnOf(h).OnPath() })
		}, "too many seeks or cuts"},
		"unknown note": {func(_ *rig, peer rawPeer, _ *anchor.Handle) { peer.path.TryNote(note(99, 0, 0)) }, "unknown note"},
		"too many bytes given back": {func(_ *rig, peer rawPeer, _ *anchor.Handle) {
			peer.path.TryNote(note(resume, 0, 1<<40))
		}, "over the limit"},
		"bytes given back that were never sent": {func(_ *rig, peer rawPeer, _ *anchor.Handle) {
			peer.path.TryNote(slices.Concat(note(hold, 1, 0), note(resume, 0, 1), []byte("a")))
		}, "do not fit"},
		"a run that resumes past the end": {func(_ *rig, peer rawPeer, _ *anchor.Handle) {
			peer.path.TryNote(slices.Concat(note(hold, 1, 0), note(resume, 1, 0)))
		}, "do not fit"},
		"flood of seeks": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			r.await("the path's end", func() bool { return !peer.path.Seek(0) && !anchor.ConnOf(h).OnPath() })
		}, "too many seeks or cuts"},
		"flood of cuts": {func(r *rig, peer rawPeer, h *anchor.Handle) {
			peer.path.Seek(0)
			for range 128 {
				cut(r, peer, stream.Cut{Position: 1 << 40})
				r.expect(h, []byte("a"))
				anchor.ConnOf(h).Unread(nil) // the next Read goes by the rules, and takes the cuts
			}
			cut(r, peer, stream.Cut{Position: 1 << 40})
		}, rules.ErrManyCuts.Error()},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				neighbour := r.connect()
				peer, h := r.connectRaw()
				c.play(r, peer, h)
				_, err := io.ReadAll(h)
				require.ErrorIs(t, err, syscall.EPROTO)
				require.ErrorContains(t, err, c.want)
				r.await("Write to fail alike", func() bool {
					_, err := h.Write([]byte("a"))
					return errors.Is(err, syscall.EPROTO)
				})
				r.await("a reset", func() bool {
					_, err := peer.socket.Write([]byte("a"))
					return err != nil && !errors.Is(err, anchor.ErrWouldBlock)
				})
				r.moveToPath(neighbour)
				assert.Zero(t, neighbour.conn(1).Stats().Moves)
			})
		})
	}
}

func TestMarkOfTheWrongLengthEndsTheConnection(t *testing.T) {
	for name, kind := range map[string]byte{"seek": 5, "cut": 6} {
		t.Run(name, func(t *testing.T) {
			var forging atomic.Bool
			tap := func(m ibvtest.Message) {
				if len(m.Data) > 100 && forging.Load() {
					m.Data[0] = kind
				}
			}
			simulated(t, ibvtest.Config{Tap: tap}, func(t *testing.T, r *rig) {
				p := r.connect()
				r.moveToPath(p)
				forging.Store(true)
				r.write(p.ends[0], make([]byte, 100))
				for range 2 { // the path's end must not replace the error
					_, err := p.ends[1].Read(make([]byte, 100))
					require.ErrorIs(t, err, syscall.EPROTO)
					require.ErrorContains(t, err, "bad length")
					synctest.Wait()
				}
			})
		})
	}
}

// FuzzCarriers plays a peer from pairs of a step and a number. Only the bytes
// on its path have the bit onPath, and their other bits give their offset.
func FuzzCarriers(f *testing.F) {
	const onPath = 0x40
	const (
		seek = iota
		seekFar
		cut
		pathBytes
		anchorBytes
		anchorHeader
		pathFIN
		dropPath
		wait
		steps
	)
	f.Add([]byte{anchorBytes, 3, seek, 3, cut, 3, pathBytes, 9, wait, 0, dropPath, 0, anchorHeader, 10, anchorBytes, 8})
	f.Add([]byte{seekFar, 1, pathBytes, 9, seek, 0, pathBytes, 4, pathFIN, 0})
	f.Add([]byte{seek, 0, cut, 0, cut, 0, cut, 9, wait, 0, anchorHeader, 0, anchorHeader, 63, anchorBytes, 1})
	f.Fuzz(func(t *testing.T, script []byte) {
		simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
			peer, h := r.connectRaw()
			var got []byte
			ended := make(chan error)
			go func() {
				var err error
				got, err = io.ReadAll(h)
				ended <- err
			}()
			next := func(n byte) (data []byte) {
				for i := range n {
					data = append(data, onPath|(byte(peer.path.Offset())+i)%onPath)
				}
				return data
			}
			for script = script[:min(len(script), 400)]; len(script) >= 2; script = script[2:] {
				switch n := script[1]; script[0] % steps {
				case seek:
					peer.path.Seek(uint64(n))
				case seekFar:
					peer.path.Seek(-uint64(n))
				case cut:
					peer.path.ProposeCut(stream.Cut{Position: uint64(n), Marker: 0x80}, next(1))
				case pathBytes:
					peer.path.TryWrite(next(n))
				case anchorBytes:
					_, _ = peer.socket.Write(make([]byte, n))
				case anchorHeader:
					_, _ = peer.socket.Write(header(0x80, uint64(n&^onPath)))
				case pathFIN:
					_ = peer.path.CloseWrite()
				case dropPath:
					peer.path.Drop()
				case wait:
					time.Sleep(time.Millisecond)
				}
			}
			_ = peer.socket.CloseWrite()
			if err := <-ended; err != nil {
				require.ErrorIs(t, err, syscall.EPROTO)
			}
			for offset, b := range got {
				if b&onPath != 0 {
					require.EqualValues(t, offset%onPath, b%onPath, "the byte at %d", offset)
				}
			}
		})
	})
}
