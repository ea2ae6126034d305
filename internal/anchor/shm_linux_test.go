package anchor_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var errWrongBytes = errors.New("read bytes that were not written")

// A flow writes a seed's stream to one end until stop, and checks it at the other.
type flow struct {
	written, read atomic.Int64
	wrote, ended  <-chan error
}

func startFlow(from, to *anchor.Handle, seed uint64, stop *atomic.Bool) *flow {
	f := &flow{}
	f.wrote = testbed.Go(func() error {
		for source, buffer := testbed.Stream(seed), make([]byte, 100<<10); !stop.Load(); {
			p := buffer[:1+rand.N(len(buffer))>>(4*rand.N(4))]
			_, _ = source.Read(p)
			n, err := from.Write(p)
			if f.written.Add(int64(n)); err != nil {
				return err
			}
		}
		return from.CloseWrite()
	})
	f.ended = testbed.Go(func() error {
		for source, got, want := testbed.Stream(seed), make([]byte, 64<<10), make([]byte, 64<<10); ; {
			n, err := to.Read(got[:1+rand.N(len(got))])
			if _, _ = source.Read(want[:n]); !bytes.Equal(got[:n], want[:n]) {
				return errWrongBytes
			}
			if f.read.Add(int64(n)); err != nil {
				return err
			}
		}
	})
	return f
}

// breakLink shuts down the socket at one end of the rig's link, and reports whether it has one.
func (r *rig) breakLink() bool {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(r.t, err)
	nameOf := []func(int) (unix.Sockaddr, error){unix.Getsockname, unix.Getpeername}[rand.N(2)]
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		fd, err := unix.FcntlInt(uintptr(number), unix.F_DUPFD_CLOEXEC, 0) // which keeps its meaning
		if err != nil {
			continue
		}
		name, _ := nameOf(fd)
		_, unconnected := unix.Getpeername(fd)
		addr, _ := name.(*unix.SockaddrUnix)
		found := addr != nil && unconnected == nil && strings.HasPrefix(addr.Name, fmt.Sprintf("@rnet-shm/%d/", r.door.Addr().(*net.TCPAddr).Port))
		found = found && unix.Shutdown(fd, unix.SHUT_RDWR) == nil
		if _ = unix.Close(fd); found {
			return true
		}
	}
	return false
}

func TestBreakingTheLinkLosesNothing(t *testing.T) {
	r := newSHMRig(t)
	var stop atomic.Bool
	var flows []*flow
	pairs := []*pair{r.connect(), r.connect()}
	for i, p := range pairs {
		flows = append(flows, startFlow(p.ends[0], p.ends[1], uint64(i), &stop), startFlow(p.ends[1], p.ends[0], uint64(i+2), &stop))
	}
	for range 40 {
		if rand.N(3) > 0 { // or else perhaps during the join
			r.await("a return to shm", func() bool { return pairs[0].conn(0).Stats().Carrier == "shm" })
		}
		time.Sleep(rand.N(3 * time.Millisecond))
		r.await("a link", r.breakLink)
	}
	stop.Store(true)
	r.breakLink()
	for _, f := range flows {
		require.NoError(t, testbed.Await(t, f.wrote))
		require.ErrorIs(t, testbed.Await(t, f.ended), io.EOF)
		require.Equal(t, f.written.Load(), f.read.Load())
	}
	assert.NotZero(t, r.group.Moves()["failed"])
	assert.NotZero(t, r.group.Moves()["restored"])
}

// Dropping a path that the peer still publishes to would lose bytes.
func TestSecondPathOnSHMLosesNothing(t *testing.T) {
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	r.write(p.ends[0], []byte("before"))
	p.keeper.Replace()
	r.write(p.ends[0], []byte("after"))
	r.expect(p.ends[1], []byte("beforeafter"))
	r.send(p, 1, []byte("reply"))
}

// A Write that a break has cut short is sent again, though the reader may have had it.
func TestDuplicatesAfterABreakDoNotResetAClosedConnection(t *testing.T) {
	r := newSHMRig(t)
	peer, h := r.connectRaw()
	require.True(t, peer.path.Seek(0))
	require.Equal(t, 7, peer.path.TryWrite([]byte("request")))
	r.expect(h, []byte("request"))
	require.True(t, r.breakLink())
	r.await("the path's end", func() bool { return !anchor.ConnOf(h).OnPath() })

	require.NoError(t, h.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	written, err := h.Write(make([]byte, 32<<20)) // more than the kernel takes
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, h.Close())
	r.write(peer.socket, []byte("request"))
	read, buffer := 0, make([]byte, 32<<20)
	r.await("the end of the reply", func() bool {
		var n int
		n, err = peer.socket.Read(buffer)
		read += n
		return err != nil && !errors.Is(err, anchor.ErrWouldBlock)
	})
	require.ErrorIs(t, err, io.EOF)
	require.Equal(t, written, read)
}

// A doubtingProvider dials queue pairs that stop publishing once doubt reports true.
type doubtingProvider struct {
	ibv.Provider
	doubt func() bool
}

func (p doubtingProvider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	endpoint, err := p.Provider.Resolve(ctx, dst, opts)
	return doubtingEndpoint{endpoint, p.doubt}, err
}

type doubtingEndpoint struct {
	ibv.Endpoint
	doubt func() bool
}

func (e doubtingEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd, cfg)
	if err != nil {
		return nil, err
	}
	return &doubtingQP{QP: qp, PublishingQP: qp.(ibv.PublishingQP), doubt: e.doubt}, nil
}

type doubtingQP struct {
	ibv.QP
	ibv.PublishingQP
	doubt   func() bool
	doubted bool
}

func (q *doubtingQP) Published() bool {
	q.doubted = q.doubted || q.doubt()
	return !q.doubted && q.PublishingQP.Published()
}

func newDoubtingRig(t *testing.T, doubt func(*rig) bool) *rig {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	r := &rig{t: t, transport: "shm", tcpBuffer: 100}
	r.open(netip.MustParseAddr("127.0.0.1"), doubtingProvider{provider, func() bool { return doubt(r) }}, provider)
	return r
}

func TestRecalledBytesDoNotCountAsPublished(t *testing.T) {
	r := newDoubtingRig(t, func(*rig) bool { return true })
	peer, _ := r.connectRaw()
	require.True(t, peer.path.Seek(0))
	require.True(t, peer.path.Open())
	wrote := testbed.Go(func() error {
		_, err := peer.path.WriteTied([]byte("data"))
		return err
	})
	r.await("the post", func() bool { return peer.path.Offset() > 0 })
	_, unacknowledged := peer.path.Recall()
	require.Equal(t, "data", string(unacknowledged))
	require.ErrorIs(t, testbed.Await(t, wrote), stream.ErrDiverted)
}

// The link breaks under a Write, and the anchor is full until the next path has come.
func TestExitAfterAWriteThatChangedPathsGivesEOF(t *testing.T) {
	for _, size := range []int{1000, 1 << 20} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			var armed atomic.Bool
			r := newDoubtingRig(t, func(r *rig) bool { return armed.Swap(false) && r.breakLink() })
			p := r.connect()
			r.moveToPath(p)

			var got []byte
			ended := testbed.Go(func() (err error) {
				got, err = io.ReadAll(p.ends[1])
				return err
			})
			data, release := testbed.Bytes(1, size), p.link.Hold()
			armed.Store(true)
			r.write(p.ends[0], data)
			p.link.Ends[0].Exit()
			require.NoError(t, r.stacks[0].Close())
			release()
			require.NoError(t, testbed.Await(t, ended))
			require.Equal(t, data, got)
		})
	}
}

// The slots of a region, as docs/shm.md lays them out.
const (
	slotsOffset, slotSize, slotCount = 44928, 128, 1025
	stampTop, lengthTop              = 7, 15
)

// aliasRegions maps the start of each of this process's shm regions again, so
// that it stays when its link ends.
func aliasRegions(t *testing.T) (aliases []int64) {
	const size = slotsOffset + slotSize*slotCount
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		var start, end, offset uintptr
		var access string
		if _, _ = fmt.Sscanf(line, "%x-%x %s %x", &start, &end, &access, &offset); !strings.Contains(line, "memfd:rnet-shm") || offset != 0 {
			continue
		}
		alias, _, errno := unix.Syscall6(unix.SYS_MREMAP, start, 0, size, unix.MREMAP_MAYMOVE, 0, 0)
		require.Zero(t, errno)
		t.Cleanup(func() { _, _, _ = unix.Syscall(unix.SYS_MUNMAP, alias, size, 0) })
		aliases = append(aliases, int64(alias))
	}
	require.NotEmpty(t, aliases)
	return aliases
}

// The damage is to what announces a message. Nothing guards a payload.
func TestCorruptedMemoryGivesNoFalseEOFAndNoWrongBytes(t *testing.T) {
	memory, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer memory.Close()
	broken := 0
	for round := range 20 {
		t.Run(fmt.Sprint(round), func(t *testing.T) {
			r := newSHMRig(t)
			p := r.connect()
			r.moveToPath(p)
			regions := aliasRegions(t)
			var stop atomic.Bool
			flows := []*flow{startFlow(p.ends[0], p.ends[1], 1, &stop), startFlow(p.ends[1], p.ends[0], 2, &stop)}
			time.Sleep(rand.N(2 * time.Millisecond))
			stop.Store(round%4 < 2) // the damage races with the end of the stream
			region, field := regions[rand.N(len(regions))], []int64{stampTop, lengthTop}[round%2]
			for slot := range int64(slotCount) {
				_, err := memory.WriteAt([]byte{0x7f}, region+slotsOffset+slot*slotSize+field)
				require.NoError(t, err)
			}
			stop.Store(true)
			for _, f := range flows {
				_ = testbed.Await(t, f.wrote) // it fails if the connection has
				if err := testbed.Await(t, f.ended); errors.Is(err, io.EOF) {
					require.Equal(t, f.written.Load(), f.read.Load())
				} else {
					require.True(t, errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPROTO), "%v", err)
					broken++
				}
			}
		})
	}
	assert.NotZero(t, broken, "the damage never reached a reader")
}
