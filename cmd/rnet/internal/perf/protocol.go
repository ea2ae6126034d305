// Package perf is the server and client behind perf, selftest and doctor's
// transfers.
//
// A connection carries one test. The client sends a request, the server answers
// with a reply that accepts or refuses it, and the test's bytes follow.
package perf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/rsock-go/rnet"
)

const (
	// MaxSize bounds a message.
	MaxSize = 4 << 20
	// Patience is how long past its duration a test may take to end.
	Patience = time.Minute

	// requestTimeout bounds the wait for a request, and by default for its reply.
	requestTimeout = 30 * time.Second
	maxReply       = 256 << 10
)

// magic starts every request and reply.
const magic = "rnetprf1"

// An Op is what the server does with a connection.
type Op uint8

// The operations.
const (
	// OpEcho returns each message of Size bytes once all of it has come.
	OpEcho Op = iota + 1
	// OpSink reads to EOF, then replies with the count of bytes.
	OpSink
	// OpSource writes messages of Size bytes until the client half-closes.
	OpSource
	// OpMirror returns bytes as they come, until EOF.
	OpMirror
	// OpReset resets the connection when a byte comes.
	OpReset
	// OpSide replies with the port of a side listener.
	OpSide
	// OpDescribe replies with the server's description.
	OpDescribe
)

// A Side is a further listener, for options that only a listener can set.
type Side uint8

// The sides.
const (
	SidePoll Side = iota + 1
	SideSleep
	SideNoSRQ
	SideNegotiated
)

// A Request starts a test. It goes on the wire as it is, big-endian.
type Request struct {
	Op   Op
	Side Side
	// Check says that the bytes are the pattern, from offset Start.
	Check    bool
	Start    uint32
	Size     uint32
	Duration time.Duration
}

// begin sends a request and returns the body of the reply, which may take as
// long as wait. It leaves a deadline that covers the test.
func begin(conn net.Conn, req Request, wait time.Duration) ([]byte, error) {
	_ = conn.SetDeadline(time.Now().Add(wait))
	defer func() { _ = conn.SetDeadline(time.Now().Add(req.Duration + Patience)) }()
	request, _ := binary.Append([]byte(magic), binary.BigEndian, req)
	if _, err := conn.Write(request); err != nil {
		return nil, fmt.Errorf("the server is full or gone: %w", err)
	}
	reply, err := readFirstReply(conn, request)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fmt.Errorf("no reply in %v, so the server is stopped or not rnet's: %w", wait, os.ErrDeadlineExceeded)
	}
	return reply, err
}

// readFirstReply knows an echo of the request, which starts as a reply does and
// may announce a body that never comes.
func readFirstReply(r io.Reader, request []byte) ([]byte, error) {
	var seen bytes.Buffer
	header, err := readHeader(io.TeeReader(r, &seen))
	if err != nil {
		return nil, err
	}
	if rest, alike := bytes.CutPrefix(request, seen.Bytes()); alike {
		seen.Reset()
		// A true reply that starts so is a refusal, after which the server closes.
		if _, _ = io.CopyN(&seen, r, int64(len(rest))); bytes.Equal(seen.Bytes(), rest) {
			return nil, errors.New("not a perf server: it echoes what it is sent")
		}
		r = io.MultiReader(&seen, r)
	}
	return header.readBody(r)
}

// readMessage reads the magic and the fixed-size T that follows it. It fails at
// the first wrong byte, since a stranger may send no more.
func readMessage[T Request | replyHeader](r io.Reader, peer string) (message T, err error) {
	got := make([]byte, len(magic))
	for have := 0; have < len(got); {
		n, err := r.Read(got[have:])
		if have += n; !strings.HasPrefix(magic, string(got[:have])) {
			return message, strangerError{peer, got[:have]}
		} else if err != nil && have < len(got) {
			return message, err
		}
	}
	err = binary.Read(r, binary.BigEndian, &message)
	return message, err
}

type strangerError struct {
	peer string
	sent []byte
}

func (e strangerError) Error() string {
	return fmt.Sprintf("not a perf %s of this version: it sent %q", e.peer, e.sent)
}

func readRequest(r io.Reader) (Request, error) { return readMessage[Request](r, "client") }

type replyHeader struct {
	Failed bool
	Length uint32
}

// writeReply sends body, or failure in its place. It returns failure too.
func writeReply(w io.Writer, body []byte, failure error) error {
	if failure != nil {
		body = []byte(failure.Error())
	}
	reply, _ := binary.Append([]byte(magic), binary.BigEndian, replyHeader{failure != nil, uint32(len(body))})
	_, err := w.Write(append(reply, body...))
	return errors.Join(failure, err)
}

func readReply(r io.Reader) ([]byte, error) {
	header, err := readHeader(r)
	if err != nil {
		return nil, err
	}
	return header.readBody(r)
}

func readHeader(r io.Reader) (replyHeader, error) {
	header, err := readMessage[replyHeader](r, "server")
	if err != nil && !errors.As(err, new(strangerError)) {
		err = fmt.Errorf("no reply, so the server is full, gone or not rnet's: %w", err)
	}
	return header, err
}

func (header replyHeader) readBody(r io.Reader) ([]byte, error) {
	if header.Length > maxReply {
		return nil, fmt.Errorf("the server's reply of %d bytes is over the limit of %d", header.Length, maxReply)
	}
	body := make([]byte, header.Length)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, fmt.Errorf("the server's reply was cut short: %w", err)
	}
	if header.Failed {
		return nil, fmt.Errorf("the server says %.1000q", body)
	}
	return body, nil
}

// FinishSink half-closes an OpSink test and compares the server's count with sent.
func FinishSink(conn rnet.Conn, sent int64) error {
	if err := conn.CloseWrite(); err != nil {
		return err
	}
	receipt, err := readReply(conn)
	if err != nil {
		return err
	}
	if string(receipt) != fmt.Sprint(sent) {
		return fmt.Errorf("sent %d bytes, but the server counted %.20q", sent, receipt)
	}
	return nil
}
