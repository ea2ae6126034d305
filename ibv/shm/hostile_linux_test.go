package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

const regionSeals = sizeSeals | unix.F_SEAL_SEAL

func greeting(v verdict) hello {
	return hello{versions: versions{sparseVersion, sparseVersion}, verdict: v}
}

// In these tests the dialer is the honest end. The other writes through its
// own mappings, as a faulty peer would.
func TestScribblingEndsThatLinkOnly(t *testing.T) {
	control := func(m controlMessage) func(*rig, *conn) {
		return func(r *rig, _ *conn) {
			r.server.mu.Lock()
			defer r.server.mu.Unlock()
			r.server.sendControl(&m)
		}
	}
	send := func(r *rig, c *conn) { r.dialer.send(c, 0, 0, make([]byte, 200)) }
	forged := func(handle, floor uint32) func(*rig, *conn) {
		return func(r *rig, c *conn) {
			r.dialer.post(0, 1)
			s := &r.server.peer.slots[0]
			s.qp, s.handle, s.floor = c.qp.Num(), handle, floor
			s.stamp.Store(1)
		}
	}
	for name, scribble := range map[string]func(*rig, *conn){
		"slot stamp": func(r *rig, _ *conn) {
			r.dialer.post(0, 1)
			r.server.peer.slots[0].stamp.Store(9)
		},
		"slot without a receive": func(r *rig, _ *conn) { r.server.peer.slots[0].stamp.Store(1) },
		"slot length": func(r *rig, _ *conn) {
			r.dialer.post(0, 1)
			r.server.peer.slots[0].length = math.MaxUint32
			r.server.peer.slots[0].stamp.Store(1)
		},
		"handle out of range":  forged(recvSlots, 0),
		"handle not posted":    forged(1, 0),
		"floor that never was": forged(0, 1),
		"handle that is in use": func(r *rig, c *conn) {
			r.dialer.post(0, 2)
			r.server.send(r.conns[1], 0, 0, []byte("first"))
			r.dialer.await(r.t, 1)
			r.server.peer.slots[1].qp = c.qp.Num()
			r.server.peer.slots[1].stamp.Store(2)
		},
		"slots that outrun the receives": func(r *rig, _ *conn) {
			r.dialer.post(0, 1)
			r.server.peer.slots[1].stamp.Store(2) // both are for no QP, so the receive is offered again
			r.server.peer.slots[0].stamp.Store(1)
		},
		"posted": func(r *rig, c *conn) {
			r.server.own.posted.Store(recvSlots + 1)
			send(r, c)
		},
		"floor": func(r *rig, c *conn) {
			r.server.own.floor.Store(math.MaxUint64)
			send(r, c)
		},
		"descriptor": func(r *rig, c *conn) {
			r.server.post(0, 1)
			r.server.own.descriptors[0] = 200<<32 | (maxArenaSize - 199)
			send(r, c)
		},
		"control stamp": func(r *rig, _ *conn) {
			r.server.peer.control[1].stamp.Store(9)
			r.server.peerControl.ring()
		},
		"control kind":           control(controlMessage{id: 1, kind: 99}),
		"request to a dialer":    control(controlMessage{id: 1, kind: controlRequest}),
		"private data":           control(controlMessage{id: 1, kind: controlAccept, privateLen: 57}),
		"wire that is no socket": func(r *rig, _ *conn) { must(0, r.server.socket.send([]byte{wireMessage}, r.emptyFile())) },
		"ring with a descriptor": func(r *rig, _ *conn) { must(0, r.server.socket.send([]byte{ringMessage}, r.emptyFile())) },
		"second hello":           func(r *rig, _ *conn) { must(0, r.server.socket.send(greeting(welcome).encode())) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			c, _ := r.connect(endless)
			neighbour := newRigOn(t, r.listener)
			neighbour.connect(endless)
			scribble(r, c)
			for _, got := range r.dialer.pollOnce() {
				require.Error(t, got.Err())
			}
			require.ErrorIs(t, receiveFrom(t, c.disconnected).Cause, syscall.EPROTO)
			require.ErrorContains(t, receiveFrom(t, r.dialer.removed).Cause, "broke the protocol")
			neighbour.carries()
		})
	}
}

func (r *rig) emptyFile() int {
	fd := must(unix.MemfdCreate("test", unix.MFD_CLOEXEC))
	r.t.Cleanup(func() { closeAll(fd) })
	return fd
}

func TestRequestWithForeignAddressesIsRejected(t *testing.T) {
	for _, forge := range []func(*endpoint){
		func(e *endpoint) { e.source = netip.MustParseAddr("203.0.113.77") },
		func(e *endpoint) { e.target = at("127.0.0.2", 1) },
	} {
		r := newRig(t)
		c := r.prepare()
		e, _ := c.Endpoint.(*endpoint)
		forge(e)
		require.ErrorIs(t, <-r.start(bounded(t), c, endless), syscall.ECONNREFUSED)
	}
}

func socketPair() (a, b *socket) {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
	return must(newSocket(pair[0], false)), must(newSocket(pair[1], false))
}

// meet answers a dial with a hello of the test's making, and returns how it ended.
func meet(t testing.TB, message []byte, fds ...int) error {
	honest, fake := socketPair()
	l := newLink(newProvider(), honest, place{})
	defer l.releaseResources()
	defer fake.close()
	require.NoError(t, fake.send(message, fds...))
	return l.meetListener()
}

func TestBadOffersAreRefused(t *testing.T) {
	narrow := uint32(arenaStep)
	memfd := func(size int64, seals int) int {
		fd := must(unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING))
		t.Cleanup(func() { closeAll(fd) })
		must(0, unix.Ftruncate(fd, size))
		must(unix.Pwrite(fd, binary.NativeEndian.AppendUint32(nil, narrow), narrowOffset))
		must(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals))
		return fd
	}
	const size = arenaOffset + arenaStep
	good, offer := memfd(size, regionSeals), greeting(welcome).encode()

	require.NoError(t, meet(t, append(hello{versions: versions{1, 9}}.encode(), "more"...), good))
	require.ErrorContains(t, meet(t, hello{versions: versions{1, 2}}.encode()), "versions 1 to 2, and this end 3 to 4")
	require.ErrorContains(t, meet(t, []byte("GET / HTTP/1.1")), "not a hello")
	require.ErrorContains(t, meet(t, offer), "0 descriptors")
	require.ErrorContains(t, meet(t, offer, good, good, good, good, good), "descriptors, not 1")
	require.ErrorContains(t, meet(t, offer, memfd(size, 0)), "not a sealed memfd")
	for _, bad := range []int64{4096, arenaOffset, size + 4096, size + maxArenaSize} {
		require.ErrorContains(t, meet(t, offer, memfd(bad, regionSeals)), fmt.Sprint(bad, " bytes"))
	}
	for _, narrow = range []uint32{0, 4096, 2 * arenaStep} {
		require.ErrorContains(t, meet(t, offer, memfd(size, regionSeals)), "has a first part of")
	}
}

// lingeringSocket returns a loopback TCP socket whose last close waits an hour
// for a reader that takes nothing until the test is over.
func lingeringSocket(t *testing.T) int {
	ln := must(net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyLoopback)))
	defer ln.Close()
	conn := must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(ln.Addr().String()))))
	defer conn.Close()
	reader := must(ln.AcceptTCP())
	t.Cleanup(func() { _ = reader.Close() })
	require.NoError(t, conn.SetLinger(3600))

	var fd int
	require.NoError(t, must(conn.SyscallConn()).Control(func(own uintptr) {
		fd = must(unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0))
	}))
	var err error
	for block := make([]byte, 64<<10); err == nil; {
		_, err = unix.Write(fd, block)
	}
	require.ErrorIs(t, err, unix.EAGAIN)
	return fd
}

func TestPassedSocketThatLingersHoldsNobody(t *testing.T) {
	doorbell := must(openSocket(unix.SOCK_STREAM))
	defer closeAll(doorbell)
	meet := func(l *link) { _ = l.meetListener() }
	for label, c := range map[string]struct {
		before []int
		act    func(*link)
	}{
		"unread, as a stranger's is": {nil, func(*link) {}},
		"in a hello":                 {nil, meet},
		"past the room of a hello":   {slices.Repeat([]int{doorbell}, 8), meet},
		"after the hello":            {nil, func(l *link) { l.takeMessage() }},
	} {
		t.Run(label, func(t *testing.T) {
			honest, fake := socketPair()
			defer fake.close()
			fd := lingeringSocket(t)
			require.NoError(t, fake.send(greeting(welcome).encode(), append(c.before, fd)...))
			closeAll(fd)

			done := make(chan struct{})
			go func() {
				l := newLink(newProvider(), honest, place{})
				c.act(l)
				l.releaseResources()
				close(done)
			}()
			receiveFrom(t, done)
		})
	}
}

func FuzzRendezvous(f *testing.F) {
	own, memfd, err := createRegion(arenaStep, 0, regionSeals)
	require.NoError(f, err)
	own.unmap()
	doorbell := must(openSocket(unix.SOCK_STREAM))
	defer closeAll(memfd, doorbell)
	f.Add(greeting(welcome).encode(), []byte{0})
	f.Add(greeting(refusedLinks).encode(), []byte{})
	f.Add([]byte(helloMagic), []byte{1, 0, 0, 1, 1})
	f.Fuzz(func(t *testing.T, message, kinds []byte) {
		var fds []int
		for i := range kinds[:min(len(kinds), 8)] {
			fds = append(fds, [...]int{memfd, doorbell}[kinds[i]%2])
		}
		message = message[:min(len(message), 2*maxHelloSize)]
		sound := len(message) >= helloSize && bytes.HasPrefix(message, []byte(helloMagic)) &&
			message[8] <= sparseVersion && message[9] >= sparseVersion && message[10] == 0 &&
			len(fds) == 1 && fds[0] == memfd
		require.Equal(t, sound, meet(t, message, fds...) == nil)
	})
}

// FuzzSharedMemory runs a script of traffic, claims and scribbles on both headers.
// Whatever happens, a receive completes at most once and within its length, and
// a link that ends says why.
func FuzzSharedMemory(f *testing.F) {
	f.Add([]byte{0, 9, 0, 1, 200, 0, 2, 0, 0, 3, 1, 0})
	f.Add([]byte{0, 0, 0, 4, 20, 1, 4, 21, 1, 3, 0, 0, 5, 4, 3, 1, 255, 0})
	f.Add([]byte{1, 0, 0, 5, 2, 250, 4, 14, 2, 6, 0, 0, 0, 1, 0})
	f.Add([]byte{0, 7, 1, 0, 7, 1, 7, 0, 0, 7, 0, 0, 102, 200, 0, 8, 200, 1, 3, 0, 1, 5, 2, 1, 8, 9, 0, 3, 0, 1})
	var words []uintptr
	var h header
	for offset := uintptr(0); offset <= unsafe.Offsetof(h.lent); offset += 128 {
		words = append(words, offset)
	}
	words = append(words, unsafe.Offsetof(h.slotsTaken), unsafe.Offsetof(h.narrow), unsafe.Offsetof(h.discardable), unsafe.Offsetof(h.lead))
	words = append(words, unsafe.Offsetof(h.closedListeners), unsafe.Offsetof(h.handles), unsafe.Offsetof(h.descriptors), unsafe.Offsetof(h.descriptors)+8)
	for _, ring := range []uintptr{unsafe.Offsetof(h.control), unsafe.Offsetof(h.slots)} {
		for slot := ring; slot < ring+4*128; slot += 128 {
			words = append(words, slot, slot+8, slot+16)
		}
	}

	f.Fuzz(func(t *testing.T, script []byte) {
		r := newRig(t)
		a, b := r.connect(endless)
		sides, conns := [...]*side{r.dialer, r.server}, [...]*conn{a, b}
		var posted [2]uint64
		var claims []ibv.Claim
		defer func() {
			for _, c := range claims {
				c.Release()
			}
		}()
		completed := map[[2]uint64]bool{}
		for script = script[:min(len(script), 3*60)]; len(script) >= 3; script = script[3:] {
			op, x, y := script[0], script[1], script[2]
			end := uint64(y % 2)
			s := sides[end]
			switch op % 10 {
			case 0:
				s.post(posted[end], uint64(x%8))
				posted[end] += uint64(x % 8)
			case 1:
				conns[end].direct().TrySend([]byte{op}, make([]byte, x))
			case 2:
				s.send(conns[end], 0, ibv.SendSignaled, make([]byte, 1+int(x)*int(op/2+1)))
			case 3:
				for _, c := range s.pollOnce() {
					if c.Op == ibv.OpRecv {
						require.Less(t, c.ID, posted[end])
						require.LessOrEqual(t, c.Len, uint32(bufferSize))
						require.False(t, completed[[2]uint64{end, c.ID}])
						completed[[2]uint64{end, c.ID}] = true
					}
				}
			case 4, 5:
				value := uint64(y%16) << (y / 16 * 4)
				if op > 127 {
					value = ^value
				}
				binary.NativeEndian.PutUint64(sides[op%10-4].own.headerPages[words[int(x)%len(words)]:], value)
			case 6:
				s.advance()
				s.sweep()
			case 7:
				if c := conns[end].claim(); c != nil {
					claims = append(claims, c)
				}
			case 8, 9:
				if len(claims) > 0 {
					i := int(y) % len(claims)
					if op%10 == 8 {
						claims[i].TrySend(int(x))
					}
					claims[i].Release()
					claims = slices.Delete(claims, i, i+1)
				}
			}
		}
		for _, s := range sides {
			if end := s.ending.Load(); end != nil && end.cause != nil {
				require.True(t, errors.Is(end.cause, syscall.EPROTO), end.cause)
			}
			s.own.copying.Store(0) // spares Close its wait
		}
	})
}

func TestPeerStuckInACopyCannotHoldClose(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.provider.withdrawPause = time.Microsecond
	r.server.peer.copying.Store(1)
	require.NoError(t, a.qp.Close())
	require.NoError(t, r.dialer.srq.Close())
	require.ErrorContains(t, receiveFrom(t, r.dialer.removed).Cause, "stalled")
}
