package shm

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

const childVariable = "RNET_SHM_TEST_ECHO"

// runEchoServer serves one link until its standard input closes.
func runEchoServer(addr netip.AddrPort) {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	ln := must(newProvider().Listen(addr, ibv.ListenOptions{}))
	fmt.Println(ln.Addr())
	var (
		s     *side
		mu    sync.Mutex
		conns = map[uint32]*conn{}
		ended = make(chan *conn, maxEndpoints)
	)
	for {
		e := must(ln.Accept())
		if s == nil {
			s = newSide(e.Device())
			s.post(0, 128)
			go s.echo(func(num uint32) *conn {
				mu.Lock()
				defer mu.Unlock()
				return conns[num]
			})
		}
		c := s.newConn(e)
		mu.Lock()
		conns[c.qp.Num()] = c
		for len(ended) > 64 {
			old := <-ended
			delete(conns, old.qp.Num())
			old.close()
		}
		mu.Unlock()
		_ = e.Accept(ibv.ConnParams{RNRRetry: endless, OnEvent: func(event ibv.Event) {
			if event.Type == ibv.EventDisconnected {
				ended <- c
			}
		}})
	}
}

// echo answers every message but those that start with quiet.
func (s *side) echo(find func(uint32) *conn) {
	var got [32]ibv.Completion
	for taken, sent := uint64(0), uint64(0); ; {
		for _, c := range got[:s.spinOrSleep(got[:])] {
			if c.Op != ibv.OpRecv {
				continue
			}
			if message := s.buffer(c.ID)[:c.Len]; message[0] != quiet {
				sent++
				s.send(find(c.QP), 0, signalEvery16(sent), message)
			}
			s.repost(&taken)
		}
	}
}

const quiet = 'q'

func signalEvery16(n uint64) ibv.SendFlags {
	if n%16 == 0 {
		return ibv.SendSignaled
	}
	return 0
}

// repost keeps 128 buffers in turn, and gives them back 16 at a time.
func (s *side) repost(taken *uint64) {
	if *taken++; *taken%16 == 0 {
		s.post((*taken-16)%128, 16)
	}
}

func (s *side) spinOrSleep(into []ibv.Completion) int {
	for spins := 0; ; spins++ {
		if spins >= 2000 {
			must(0, s.cq.Arm())
		}
		if n := must(s.cq.Poll(into)); n > 0 {
			return n
		}
		if spins >= 2000 {
			must(0, s.cq.Wait())
			spins = 0
		}
	}
}

// A child is an echo server in another process.
type child struct {
	ibv.Listener
	*exec.Cmd
	addr netip.AddrPort
}

func (c *child) Addr() netip.AddrPort { return c.addr }

func (c *child) kill() {
	_ = c.Process.Kill()
	_ = c.Wait()
}

func startChild(t testing.TB, addr netip.AddrPort, attr *syscall.SysProcAttr) *child {
	c := &child{Cmd: exec.Command("/proc/self/exe")}
	c.Env = append(os.Environ(), childVariable+"="+addr.String())
	c.SysProcAttr = attr
	c.Stderr = os.Stderr
	must(c.StdinPipe())
	out := bufio.NewScanner(must(c.StdoutPipe()))
	if err := c.Start(); attr != nil && err != nil {
		unavailable(t, "cannot run a process as another user:", err)
	} else {
		require.NoError(t, err)
	}
	t.Cleanup(c.kill)
	require.True(t, out.Scan())
	c.addr = netip.MustParseAddrPort(out.Text())
	return c
}

func (r *rig) connectToChild() *conn {
	c := r.prepare()
	must(c.Connect(bounded(r.t), c.params(endless)))
	return c
}

func TestKilledPeerIsDrainedThenReported(t *testing.T) {
	server := startChild(t, privateAddr(), nil)
	r := newRigOn(t, server)
	c := r.connectToChild()
	r.dialer.post(0, 1)
	r.dialer.send(c, 0, 0, []byte("last words"))
	eventually(t, r.dialer.arrived)
	server.kill()

	// The new listener is reached even if the death has not been noticed yet.
	newRigWith(t, r.provider, listen(t, server.addr, ibv.ListenOptions{})).carries()

	require.NoError(t, receiveFrom(t, c.disconnected).Cause)
	require.Equal(t, ibv.EventDeviceRemoved, receiveFrom(t, r.dialer.removed).Type)
	got := r.dialer.await(t, 1)[0]
	require.Equal(t, "last words", string(r.dialer.buffer(got.ID)[:got.Len]))
	r.dialer.send(c, 7, 0, []byte("anyone?"))
	require.Equal(t, ibv.StatusRetryExceeded, r.dialer.await(t, 1)[0].Status)
}

func newRigWith(t testing.TB, p *Provider, ln ibv.Listener) *rig {
	r := newRigOn(t, ln)
	r.provider = p
	return r
}

// privateAddr has a loopback address made from the process id, so that no
// other test process can take a port that this one has just freed.
func privateAddr() netip.AddrPort {
	pid := os.Getpid()
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 128 | byte(pid>>16), byte(pid >> 8), byte(pid)}), 2000)
}

// roundTrip sends message and waits for its echo.
func (s *side) roundTrip(c *conn, message []byte, got []ibv.Completion, taken *uint64) {
	s.send(c, 0, signalEvery16(*taken), message)
	for {
		for _, c := range got[:s.spinOrSleep(got)] {
			if c.Op == ibv.OpRecv {
				s.repost(taken)
				return
			}
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	r := newRigOn(b, startChild(b, anyLoopback, nil))
	c, got, taken := r.connectToChild(), make([]ibv.Completion, 32), uint64(0)
	r.dialer.post(0, 128)
	message := make([]byte, 16+64)
	for b.Loop() {
		r.dialer.roundTrip(c, message, got, &taken)
	}
}

func BenchmarkStream(b *testing.B) {
	for _, size := range []int{16 + 64, 16 + 2048, bufferSize} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			r := newRigOn(b, startChild(b, anyLoopback, nil))
			c, got, sent := r.connectToChild(), make([]ibv.Completion, 32), uint64(0)
			message := make([]byte, size)
			message[0] = quiet
			b.SetBytes(int64(size))
			for b.Loop() {
				sent++
				r.dialer.send(c, 0, signalEvery16(sent), message)
				if sent%16 == 0 {
					r.dialer.spinOrSleep(got)
				}
			}
			b.ReportMetric(float64(r.dialer.tx.rnrCount.Load())/float64(sent), "RNR/op")
		})
	}
}

func BenchmarkDialRoundTripClose(b *testing.B) {
	r := newRigOn(b, startChild(b, anyLoopback, nil))
	r.connectToChild()
	r.dialer.post(0, 128)
	ctx, message, got, taken := context.Background(), make([]byte, 16+64), make([]ibv.Completion, 32), uint64(0)
	for b.Loop() {
		c := r.dialer.newConn(must(r.provider.Resolve(ctx, r.listener.Addr(), ibv.DialOptions{})))
		must(c.Connect(ctx, ibv.ConnParams{RNRRetry: endless}))
		r.dialer.roundTrip(c, message, got, &taken)
		c.close()
	}
}
