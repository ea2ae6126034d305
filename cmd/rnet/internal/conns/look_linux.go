package conns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/beacon"
)

// findings are one process's part of a report.
type findings struct {
	conns []Conn
	gaps  []Gap
	// lacksBeacon says that the process has connections or links, and nobody to ask.
	lacksBeacon bool
}

func (f *findings) note(p Process, why error) {
	if gap := (Gap{p, why.Error()}); len(f.gaps) == 0 || f.gaps[len(f.gaps)-1] != gap {
		f.gaps = append(f.gaps, gap)
	}
}

type ends struct{ local, remote netip.AddrPort }

// look gives a process that lacks a beacon a second chance: any does for a moment,
// as its first connection comes and its last goes.
func (s *Scanner) look(ctx context.Context, p *process, tables *socketTables) findings {
	const moment = 100 * time.Millisecond
	found := s.lookOnce(ctx, p, tables)
	if found.lacksBeacon {
		time.Sleep(moment)
		if found = s.lookOnce(ctx, p, tables); found.lacksBeacon {
			found.note(p.Process, errNoBeacon)
		}
	}
	return found
}

// lookOnce joins a process's answers with its marked sockets.
func (s *Scanner) lookOnce(ctx context.Context, p *process, tables *socketTables) findings {
	folder, err := p.open("fd")
	if err != nil {
		return s.failure(p.Process, err)
	}
	defer folder.Close()
	held, err := holdingsIn(folder)
	if err != nil {
		return s.failure(p.Process, err)
	}
	found := s.ask(ctx, p, folder, held.boards)
	described := make(map[ends]int, len(found.conns))
	for i, conn := range found.conns {
		described[ends{parseAddr(conn.Local), parseAddr(conn.Remote)}] = i
	}
	find, notes := tables.finder(p), sync.OnceValue(p.notes)
	var undescribed bool
	for inode, marked := range held.sockets {
		socket, err := find(inode)
		if err != nil && !isGone(err) {
			found.note(p.Process, fmt.Errorf("its TCP sockets cannot be listed: %w", err))
		}
		if socket == nil { // it has been closed or reset
			continue
		}
		if i, ok := described[socket.ends]; ok && marked.Reason == "" {
			found.conns[i].addKernelsPart(socket)
			continue
		}
		if marked.Reason == "" && !isStillOpen(folder, marked.entry, inode) { // it was closed before the answer
			continue
		}
		undescribed = undescribed || marked.Reason == ""
		conn := Conn{Process: p.Process, Local: socket.local.String(), Remote: socket.remote.String(), Started: marked.marked}
		if conn.addKernelsPart(socket); marked.Reason != "" {
			conn.Transport, conn.Carrier, conn.Moves = "tcp", "tcp", new(uint64)
			conn.Written, conn.Read, conn.counted = socket.written, socket.read, socket.counted
			conn.TCPWritten, conn.TCPRead = socket.written, socket.read
			conn.Reason, conn.Why = marked.Reason, notes()[marked.Note]
		}
		found.conns = append(found.conns, conn)
	}
	// Only a process that was asked for is worth the reading of its maps.
	found.lacksBeacon = len(held.boards) == 0 && (undescribed || len(s.Processes) > 0 && p.hasLink())
	return found
}

var errNoBeacon = errors.New("it cannot be asked: it has an older rnet, is in a sandbox, has no descriptors to spare, or was handed the sockets")

func (c *Conn) addKernelsPart(socket *tcpSocket) {
	c.TCPState = socket.state.String()
	c.SendQueue += socket.sendQueue
	c.RecvQueue += socket.recvQueue
}

func (s *Scanner) ask(ctx context.Context, p *process, folder *os.File, boards []string) (found findings) {
	if p.stopped && len(boards) > 0 {
		found.note(p.Process, errors.New("it is stopped"))
		return found
	}
	for _, board := range boards {
		answer, err := beacon.Ask(ctx, folder, board, s.Patience)
		if err != nil && !errors.Is(err, beacon.ErrGone) {
			found.note(p.Process, err)
		} else if answer.Omitted > 0 {
			found.note(p.Process, fmt.Errorf("%d connections did not fit in its answer", answer.Omitted))
		}
		for i := range answer.Conns {
			found.conns = append(found.conns, connOf(p.Process, &answer.Conns[i], answer.Came))
		}
	}
	return found
}

// connOf takes a process's word, but not at any length.
func connOf(p Process, told *beacon.Conn, counted time.Time) Conn {
	conn := Conn{
		Process: p, Local: clip(told.Local), Remote: clip(told.Remote), Started: told.Started.Local(),
		Transport: clip(told.Network), Carrier: clip(told.Carrier), Moves: new(told.Moves), LastMove: clip(told.LastMove),
		Written: new(told.BytesSent), Read: new(told.BytesReceived - min(uint64(told.Unread), told.BytesReceived)), counted: counted,
		TCPWritten: new(told.TCPBytesSent), TCPRead: new(told.TCPBytesReceived),
		SendQueue: told.Undelivered, RecvQueue: told.Unread, Reason: clip(told.Reason), Why: strings.Clone(beacon.Shorten(told.Why)),
	}
	if year := conn.Started.Year(); year < 0 || year > 9999 { // JSON cannot say it
		conn.Started = time.Time{}
	}
	if conn.Transport != "tcp" {
		conn.Device = clip(told.Device)
	}
	if told.BytesSent == 0 && told.BytesReceived > told.TCPBytesReceived { // no write has chosen a carrier
		conn.Carrier = conn.Transport
	}
	if told.PeerPID > 0 {
		conn.PeerPID = new(told.PeerPID)
	}
	if told.PeerUID != -1 {
		conn.PeerUID = new(told.PeerUID)
	}
	return conn
}

// clip keeps as much as the longest address or device name has.
func clip(s string) string {
	const most = 64
	if len(s) > most {
		return strings.Clone(s[:most])
	}
	return s
}
