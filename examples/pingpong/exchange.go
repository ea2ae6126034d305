package main

import (
	"bufio"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// The client sends its addresses, the server connects its QPs and sends its
// own, and the client confirms. The dialects differ in how many addresses
// each end sends.
type dialect string

const (
	detect dialect = ""
	// rc is ibv_rc_pingpong's: one address.
	rc dialect = "rc"
	// srq is ibv_srq_pingpong's: tableSize addresses, the unused ones zero.
	srq dialect = "srq"
)

const (
	tableSize    = 256
	recordSize   = 52
	confirmation = "done\x00"

	exchangeTimeout = time.Minute
	// detectTimeout is how long a client waits for an answer to one address. An
	// srq server is silent until it has them all, and an rc server fails if it
	// gets more, so nothing else tells them apart.
	detectTimeout = time.Second
)

// An address is what a QP's peer needs to connect to it.
type address struct {
	lid     uint16
	qp, psn uint32
	gid     ibv.GID
}

func (a address) appendRecord(to []byte) []byte {
	return fmt.Appendf(to, "%04x:%06x:%06x:%x\x00", a.lid, a.qp, a.psn, a.gid[:])
}

var recordFormat = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{32})\x00$`)

func parseRecord(record string) (address, error) {
	fields := recordFormat.FindStringSubmatch(record)
	if fields == nil {
		return address{}, fmt.Errorf("the peer sent %q, which is not LID:QPN:PSN:GID", record)
	}
	// The format leaves no way for these to fail.
	lid, _ := strconv.ParseUint(fields[1], 16, 16)
	qp, _ := strconv.ParseUint(fields[2], 16, 24)
	psn, _ := strconv.ParseUint(fields[3], 16, 24)
	gid, _ := hex.DecodeString(fields[4])
	return address{uint16(lid), uint32(qp), uint32(psn), ibv.GID(gid)}, nil
}

type exchange struct {
	conn          net.Conn
	in            *bufio.Reader
	local, remote []address
	connect       func(remote []address) error
	// sent and received count records, the unused ones too.
	sent, received int
}

func newExchange(conn net.Conn, local []address, connect func([]address) error) *exchange {
	_ = conn.SetDeadline(time.Now().Add(exchangeTimeout))
	return &exchange{conn: conn, in: bufio.NewReader(conn), local: local, connect: connect}
}

func (x *exchange) asClient(d dialect) error {
	if err := x.sendUpTo(1); err != nil {
		return err
	}
	records := tableSize
	if d == rc || d == detect && len(x.local) == 1 && x.answersSoon() {
		records = 1
	}
	if err := x.sendUpTo(records); err != nil {
		return err
	}
	if err := x.receiveUpTo(records); err != nil {
		return err
	}
	if err := x.connect(x.remote); err != nil {
		return err
	}
	_, err := io.WriteString(x.conn, confirmation)
	return err
}

func (x *exchange) answersSoon() bool {
	_ = x.conn.SetReadDeadline(time.Now().Add(detectTimeout))
	_, err := x.in.Peek(1)
	_ = x.conn.SetReadDeadline(time.Now().Add(exchangeTimeout))
	return !errors.Is(err, os.ErrDeadlineExceeded)
}

// asServer needs no dialect. With one QP it answers the first address at once,
// and what comes next shows whether the client has more.
func (x *exchange) asServer() error {
	records := tableSize
	if len(x.local) == 1 {
		records = 1
	}
	if err := x.receiveUpTo(records); err != nil {
		return err
	}
	if err := x.connect(x.remote); err != nil {
		return err
	}
	if err := x.sendUpTo(records); err != nil {
		return err
	}
	next, err := x.in.Peek(len(confirmation))
	if err == nil && records == 1 && string(next) != confirmation {
		if err := x.receiveUpTo(tableSize); err != nil {
			return err
		}
		if err := x.sendUpTo(tableSize); err != nil {
			return err
		}
		next, err = x.in.Peek(len(confirmation))
	}
	if err != nil {
		return fmt.Errorf("the peer did not confirm: %w", err)
	}
	if string(next) != confirmation {
		return fmt.Errorf("the peer confirmed with %q, not %q", next, confirmation)
	}
	return nil
}

func (x *exchange) sendUpTo(records int) error {
	var text []byte
	for ; x.sent < records; x.sent++ {
		var a address
		if x.sent < len(x.local) {
			a = x.local[x.sent]
		}
		text = a.appendRecord(text)
	}
	if len(text) == 0 {
		return nil
	}
	_, err := x.conn.Write(text)
	return err
}

func (x *exchange) receiveUpTo(records int) error {
	record := make([]byte, recordSize)
	for ; x.received < records; x.received++ {
		if _, err := io.ReadFull(x.in, record); err != nil {
			return fmt.Errorf("the peer sent %d of %d addresses (both ends need the same -q, and ibv_rc_pingpong needs -q 1): %w", x.received, records, err)
		}
		a, err := parseRecord(string(record))
		if err != nil {
			return err
		}
		if a.qp != 0 {
			x.remote = append(x.remote, a)
		}
	}
	if len(x.remote) != len(x.local) {
		return fmt.Errorf("the peer has %d QPs and this end %d: give both the same -q", len(x.remote), len(x.local))
	}
	return nil
}
