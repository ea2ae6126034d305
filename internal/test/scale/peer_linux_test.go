package scale

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/leaf/usage"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// peerVariable makes the test binary a peer, which obeys commands on its input.
const peerVariable = "RNET_TEST_PEER"

// concurrentDials keeps a slow device busy without running its retries out.
const concurrentDials = 4

type verb string

const (
	// limit sets RLIMIT_MEMLOCK to Count bytes.
	limit  verb = "limit"
	listen verb = "listen"
	// dial adds connections until there are Count, or one fails.
	dial verb = "dial"
	// send and echo carry Size bytes there and back on Count connections at once, from First.
	send    verb = "send"
	echo    verb = "echo"
	measure verb = "measure"
)

type command struct {
	Verb               verb
	Network, Address   string
	First, Count, Size int
}

type reply struct {
	Err, Address string
	Conns        int
	usage.Held
}

// A peer holds one end of many connections, and no goroutine for an idle one.
type peer struct {
	mu    sync.Mutex
	added sync.Cond
	conns []net.Conn
}

func playPeer() {
	p := new(peer)
	p.added.L = &p.mu
	parent := child.Parent()
	for {
		c, err := child.Receive[command](parent)
		if err != nil {
			os.Exit(0)
		}
		var r reply
		if err := p.handle(c, &r); err != nil {
			r.Err = err.Error()
		}
		r.Conns = len(p.await(0))
		_ = child.Send(parent, r)
	}
}

func (p *peer) handle(c command, r *reply) error {
	switch c.Verb {
	case limit:
		return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: uint64(c.Count), Max: uint64(c.Count)})
	case listen:
		ln, err := rnet.Listen(c.Network, c.Address)
		if err != nil {
			return err
		}
		r.Address = ln.Addr().String()
		go func() {
			for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
				p.add(conn)
			}
		}()
		return nil
	case dial:
		return inParallel(c.Count-len(p.await(0)), concurrentDials, func(int) error {
			conn, err := rnet.Dial(c.Network, c.Address)
			if err == nil {
				p.add(conn)
			}
			return err
		})
	case send, echo:
		conns := p.await(c.First + c.Count)[c.First:]
		return inParallel(c.Count, c.Count, func(i int) error {
			if c.Verb == send {
				return roundTrip(conns[i], uint64(i), c.Size)
			}
			return echoOnce(conns[i], c.Size)
		})
	case measure:
		var err error
		r.Held, err = usage.ReadHeld()
		return err
	}
	return fmt.Errorf("unknown command %q", c.Verb)
}

func (p *peer) add(conn net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = append(p.conns, conn)
	p.added.Broadcast()
}

func (p *peer) await(count int) []net.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.conns) < count {
		p.added.Wait()
	}
	return p.conns
}

func roundTrip(conn net.Conn, seed uint64, size int) error {
	sent, got := testbed.Bytes(seed, size), make([]byte, size)
	if _, err := conn.Write(sent); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("connection %d got wrong bytes back", seed)
	}
	return nil
}

func echoOnce(conn net.Conn, size int) error {
	data := make([]byte, size)
	if _, err := io.ReadFull(conn, data); err != nil {
		return err
	}
	_, err := conn.Write(data)
	return err
}

// inParallel makes count calls from so many goroutines, each of which stops at
// its first error, and returns one of the errors.
func inParallel(count, goroutines int, call func(i int) error) error {
	errs := make([]error, goroutines)
	var running sync.WaitGroup
	for g := range goroutines {
		running.Go(func() {
			for i := g; i < count && errs[g] == nil; i += goroutines {
				errs[g] = call(i)
			}
		})
	}
	running.Wait()
	return cmp.Or(errs...)
}
