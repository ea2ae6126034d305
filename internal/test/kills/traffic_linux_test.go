package kills

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// errBrokenPromise marks what no kill can excuse.
var errBrokenPromise = errors.New("broken promise")

// An order opens each connection. Both ends then send Size bytes of a seeded
// stream and close their half.
type order struct {
	Victim, Seed, Size uint64
}

// dice are the choices of one of a victim's dialers, or for -1 of its killer.
func dice(victim, dialer int) *rand.Rand {
	return rand.New(rand.NewPCG(*seed, uint64(victim*(dialers+1)+dialer+1)))
}

// newOrder mixes connections that are mostly set-up and close with long ones.
func newOrder(victim int, dice *rand.Rand) order {
	return order{uint64(victim), dice.Uint64(), dice.Uint64N(1 << (8 + 4*dice.IntN(5)))}
}

// request plays the dialer's end. progress hears of every verified read.
func request(conn net.Conn, o order, progress func(int)) error {
	defer conn.Close()
	if err := binary.Write(conn, binary.LittleEndian, o); err != nil {
		return err
	}
	return exchange(conn, o.Seed, o.Seed+1, o.Size, progress)
}

func readOrder(conn net.Conn) (o order, err error) {
	err = binary.Read(conn, binary.LittleEndian, &o)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("%w: EOF in the order", errBrokenPromise)
	}
	return o, err
}

// respond plays the acceptor's end, after readOrder.
func respond(conn net.Conn, o order, progress func(int)) error {
	return exchange(conn, o.Seed+1, o.Seed, o.Size, progress)
}

// exchange leaves both directions to find a failure for themselves.
func exchange(conn net.Conn, ours, theirs, size uint64, progress func(int)) error {
	sent := testbed.Go(func() error {
		if _, err := io.CopyN(conn, testbed.Stream(ours), int64(size)); err != nil {
			return err
		}
		return conn.(rnet.Conn).CloseWrite()
	})
	err := verify(conn, theirs, size, progress)
	if errors.Is(err, errBrokenPromise) {
		return err
	}
	return errors.Join(err, <-sent)
}

func verify(conn net.Conn, seed, size uint64, progress func(int)) error {
	stream, got, want := testbed.Stream(seed), make([]byte, 16<<10), make([]byte, 16<<10)
	for total := uint64(0); ; {
		n, err := conn.Read(got)
		_, _ = stream.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			return fmt.Errorf("%w: wrong bytes at offset %d", errBrokenPromise, total)
		}
		total += uint64(n)
		switch {
		case total > size, errors.Is(err, io.EOF) && total < size:
			return fmt.Errorf("%w: %d bytes of %d, then %v", errBrokenPromise, total, size, err) //nolint:errorlint // EOF is the fault
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		progress(n)
	}
}

// serve handles connections until the listener is closed and they have ended.
func serve(ln net.Listener, handle func(net.Conn)) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		handlers.Go(func() {
			defer conn.Close()
			handle(conn)
		})
	}
}
