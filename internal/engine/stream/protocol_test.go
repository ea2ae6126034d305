package stream_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
	"github.com/rsock-go/rnet/rsock/credits"
)

func helloWith(change func(*wire.Hello)) []byte {
	h := rawHello
	change(&h)
	return h.Marshal()
}

var (
	futureHello     = helloWith(func(h *wire.Hello) { h.Versions = wire.Versions{Min: 200, Max: 201} })
	noCommonVersion = fmt.Sprintf("this end speaks %d to %d, the peer 200 to 201", stream.Versions.Min, stream.Versions.Max)
	badHellos       = map[string]struct {
		hello   []byte
		refusal wire.Refusal
	}{
		"wrong magic":     {[]byte("GET / HTTP/1.1\r\n"), wire.RefusedHandshake},
		noCommonVersion:   {futureHello, wire.RefusedVersion},
		"3 credits":       {helloWith(func(h *wire.Hello) { h.Credits = 3 }), wire.RefusedHandshake},
		"segment size 16": {helloWith(func(h *wire.Hello) { h.Segment = 16 }), wire.RefusedHandshake},
		"window 0":        {helloWith(func(h *wire.Hello) { h.Window = 0 }), wire.RefusedHandshake},
	}
)

func TestListenerRefusesBadRequestsAtNoCost(t *testing.T) {
	simulate(t, setup{listen: rsock.ListenConfig{Backlog: 1}}, func(t *testing.T, w *world) {
		for why, c := range badHellos {
			_, err := w.rawDial(c.hello)
			got := requireAs[*ibv.RejectError](t, err).PrivateData
			assert.Equal(t, c.refusal.Marshal(stream.Versions), bytes.TrimRight(got, "\x00"), why)
		}
		assert.Zero(t, w.server.Counters().PinnedBytes)
		exchange(t, 100, w.connect())
	})
}

func TestDialExplainsABadAnswer(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		for why, c := range badHellos {
			r, conn, err := w.dialRaw(acceptWith(c.hello))
			require.ErrorContains(t, requireAs[*rsock.ProtocolError](t, err), why)
			assert.Nil(t, conn)
			assert.Empty(t, r.heard)
		}
		for why, rejection := range map[string]string{
			noCommonVersion:              "RNET\xc8\xc9\x02",
			syscall.ECONNREFUSED.Error(): "some other protocol",
		} {
			_, _, err := w.dialRaw(func(e ibv.Endpoint) error { return e.Reject([]byte(rejection)) })
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			require.ErrorContains(t, err, why)
		}
		assert.Empty(t, w.client.streams())
		exchange(t, 100, w.connect())
	})
}

func TestNewerDialerGetsOurVersionAndItsTermsAreKept(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		request := helloWith(func(h *wire.Hello) { h.Versions.Max, h.Window = 200, 500 })
		r, err := w.rawDial(append(request, "\x63\x02??\x01\x03tag"...))
		require.NoError(t, err)
		assert.Equal(t, wire.Hello{Versions: stream.Versions, Credits: 64, Segment: segment, Window: firstWindow}, r.terms)
		r.send(wire.Header{Type: stream.MsgOpen}, nil)
		c, err := w.server.ln.AcceptConn()
		require.NoError(t, err)
		assert.Equal(t, "tag", string(engine(c).Tag()))

		written := startWrite(c, content(0, 600))
		r.send(wire.Header{Type: stream.MsgUpdate, Limit: 600}, nil)
		require.NoError(t, <-written)
		require.NoError(t, c.CloseWrite())
		r.poll()
		assert.Equal(t, []wire.Header{
			{Type: stream.MsgData, Length: 240, Limit: firstWindow, Credits: 1},
			{Type: stream.MsgData, Length: 240, Limit: firstWindow},
			{Type: stream.MsgData, Length: 20, Limit: firstWindow, Flags: stream.FlagBlocked},
			{Type: stream.MsgData, Length: 100, Limit: firstWindow, Credits: 1, Flags: stream.FlagBlocked},
			{Type: stream.MsgFin, Limit: firstWindow},
		}, r.heard)
	})
}

const smallWindow = 4096

func sends(messages ...[]byte) func(*rawPeer) {
	return func(r *rawPeer) {
		for _, message := range messages {
			r.sendBytes(message)
		}
	}
}

var violations = map[string]struct {
	commit func(*rawPeer)
	why    string
}{
	"too many credits":    {commit: sends(frame(wire.Header{Type: stream.MsgUpdate, Credits: 2}, nil)), why: "credits granted"},
	"too large a window":  {commit: sends(frame(wire.Header{Type: stream.MsgUpdate, Limit: credits.MaxWindow + 1}, nil)), why: "window offered"},
	"window overrun":      {commit: func(r *rawPeer) { r.sendData(make([]byte, smallWindow)) }, why: "bytes sent into the window"},
	"length too long":     {commit: sends(frame(wire.Header{Type: stream.MsgData, Length: 1 << 21}, []byte("x"))), why: "length 2097152"},
	"too small a share":   {commit: sends(frame(wire.Header{Type: stream.MsgUpdate, Share: 1}, nil)), why: "share of 1"},
	"length too short":    {commit: sends(frame(wire.Header{Type: stream.MsgData, Length: 1}, []byte("xy"))), why: "length 1 for a payload of 2"},
	"empty data":          {commit: func(r *rawPeer) { r.sendData(nil) }, why: "bad length 0"},
	"FIN with a payload":  {commit: sends(frame(wire.Header{Type: stream.MsgFin, Length: 1}, []byte("x"))), why: "bad length 1"},
	"half a header":       {commit: sends(make([]byte, 8)), why: "shorter than a header"},
	"empty message":       {commit: sends(nil), why: "shorter than a header"},
	"longer than segment": {commit: func(r *rawPeer) { r.sendData(make([]byte, segment)) }, why: "longer than the segment"},
	"unknown type":        {commit: sends(frame(wire.Header{Type: 99}, nil)), why: "unknown message type 99"},
	"open out of turn":    {commit: sends(frame(wire.Header{Type: stream.MsgOpen}, nil)), why: "out of turn"},
	"flood of updates":    {commit: func(r *rawPeer) { r.flood(1000) }, why: "flood"},
	"FIN after FIN":       {commit: sends(frame(wire.Header{Type: stream.MsgFin}, nil), frame(wire.Header{Type: stream.MsgFin}, nil)), why: "after FIN"},
	"data after FIN": {
		commit: sends(frame(wire.Header{Type: stream.MsgFin}, nil), frame(wire.Header{Type: stream.MsgData, Length: 1}, []byte("x"))), why: "after FIN",
	},
	"sending without credit": {commit: func(r *rawPeer) {
		for r.sendData([]byte{0}) {
			continue
		}
	}, why: "messages in flight: 65"},
}

func TestViolationEndsOnlyItsConnection(t *testing.T) {
	hello := rawHello
	hello.Credits = credits.Min
	for name, v := range violations {
		t.Run(name, func(t *testing.T) {
			onBothQueues(t, setup{conn: rsock.Config{ReadBuffer: smallWindow}}, func(t *testing.T, w *world) {
				neighbour := w.connect()
				dialer, accepted := w.rawOpen(hello)
				acceptor, dialed, err := w.dialRaw(acceptWith(hello.Marshal()))
				require.NoError(t, err)

				for r, c := range map[*rawPeer]*rsock.Conn{dialer: accepted, acceptor: dialed} {
					r.sendData([]byte("before"))
					v.commit(r)
					assert.False(t, r.sendData([]byte("after")), "the peer is cut off")

					got, readErr := io.ReadAll(c)
					assert.Equal(t, "before", string(bytes.TrimRight(got, "\x00")))
					_, err := c.Write([]byte("x"))
					requireFatal(t, err, syscall.ECONNRESET)
					require.ErrorIs(t, err, syscall.EPROTO)
					require.ErrorContains(t, requireAs[*rsock.ProtocolError](t, err), v.why)
					// What came before a FIN is a whole stream.
					if v.why != "after FIN" {
						require.ErrorContains(t, readErr, v.why)
					}
				}
				assert.Equal(t, []*stream.Stream{engine(neighbour.a)}, w.client.streams())
				assert.Equal(t, []*stream.Stream{engine(neighbour.b)}, w.server.streams())
				exchange(t, 50_000, neighbour)
			})
		})
	}
}

func TestFloodIsCaughtWithFewCredits(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{NoSRQ: true}}.tight(2<<20), func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		require.Equal(t, credits.Min, r.terms.Credits)
		require.Less(t, r.flood(2000), 2000)
		require.ErrorContains(t, readError(c), "flood")
	})
}

func TestUnfinishedHandshakeDelaysNobodyAndNeverSurfaces(t *testing.T) {
	const timeout = 3 * time.Second
	s := setup{conn: rsock.Config{HandshakeTimeout: timeout}, listen: rsock.ListenConfig{Backlog: 2}}
	onBothQueues(t, s, func(t *testing.T, w *world) {
		rude, err := w.rawDial(rawHello.Marshal())
		require.NoError(t, err)
		rude.sendData([]byte("no opening message"))
		assert.Empty(t, w.server.streams())

		began := time.Now()
		silent, err := w.rawDial(rawHello.Marshal())
		require.NoError(t, err)
		stalled := (*rsock.Conn)(w.server.streams()[0].View())
		exchange(t, 1000, w.connect())
		assert.Zero(t, time.Since(began))

		accepted := start(func() error { _, err := w.server.ln.Accept(); return err })
		require.ErrorContains(t, readError(stalled), "never finished the handshake")
		assert.Equal(t, timeout, time.Since(began))
		idle(0)
		assert.False(t, silent.send(wire.Header{Type: stream.MsgOpen}, nil))
		assert.Empty(t, accepted)
		for range 3 {
			_, err = w.dial(w.client, w.server.addr)
			require.NoError(t, err, "the whole backlog is free again")
			idle(0)
		}
		require.NoError(t, <-accepted)
	})
}

// A judge applies the rules of docs/protocol.md to what an end receives after
// it has sent one byte.
type judge struct {
	granted     int
	limit       uint64
	stream      []byte
	fin, broken bool
}

func (j *judge) hear(message []byte) {
	if j.broken = len(message) < 16; j.broken {
		return
	}
	kind, data := message[0], message[16:]
	j.granted += int(binary.LittleEndian.Uint16(message[2:]))
	if limit := binary.LittleEndian.Uint64(message[8:]); int64(limit-j.limit) > 0 {
		j.limit = limit
	} else if message[1]&2 != 0 {
		j.limit = uint64(max(int64(limit), 1))
	}
	j.broken = kind < 2 || kind > 4 || uint64(binary.LittleEndian.Uint32(message[4:])&0xffffff) != uint64(len(data)) || message[7]&0x7f == 1 ||
		(kind == 2) != (len(data) > 0) || j.granted > 1 || j.limit-1 > 1<<30 ||
		j.fin && kind != 3 || len(j.stream)+len(data) > smallWindow
	if !j.broken {
		j.stream, j.fin = append(j.stream, data...), j.fin || kind == 4
	}
}

// Each 17 bytes of input are a header and then a payload's size, in units of 16.
// A shorter rest is sent as it is.
func FuzzFrames(f *testing.F) {
	step := func(h wire.Header) []byte { return frame(h, []byte{byte(h.Length / 16)}) }
	small, large := step(wire.Header{Type: stream.MsgData, Length: 16}), step(wire.Header{Type: stream.MsgData, Length: 2048})
	update, fin := step(wire.Header{Type: stream.MsgUpdate, Credits: 1, Limit: 1 << 30}), step(wire.Header{Type: stream.MsgFin})
	for i, input := range [][][]byte{{small, large, update, fin}, {large, large, small}, {update, update}, {fin, small}, {small, fin[:9]}, {large}} {
		f.Add(slices.Concat(input...), i%2 == 0)
	}
	f.Fuzz(func(t *testing.T, input []byte, noSRQ bool) {
		s := setup{stack: rsock.StackConfig{NoSRQ: noSRQ, SegmentSize: 4096}, conn: rsock.Config{ReadBuffer: smallWindow}}
		simulate(t, s, func(t *testing.T, w *world) {
			r, c := w.rawOpen(rawHello)
			send(t, c, []byte("x"))
			j := judge{limit: uint64(rawHello.Window), stream: []byte{}}
			// So few messages that no credit is due back.
			for message := range slices.Chunk(input[:min(len(input), 30*17)], 17) {
				if len(message) == 17 {
					message = slices.Concat(message[:16], content(len(j.stream), 16*int(message[16])))
				}
				require.True(t, r.sendBytes(message))
				if j.hear(message); j.broken {
					break
				}
			}
			require.NoError(t, r.endpoint.Disconnect())
			idle(0)
			got, err := io.ReadAll(c)
			require.Equal(t, j.stream, got)
			if j.fin {
				require.NoError(t, err)
				return
			}
			require.ErrorIs(t, err, syscall.ECONNRESET)
			require.Equal(t, j.broken, errors.Is(err, syscall.EPROTO), err)
		})
	})
}
