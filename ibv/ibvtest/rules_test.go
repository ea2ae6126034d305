package ibvtest

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// A lab is a fixture on a simulated fabric, which collects violations.
type lab struct {
	*fixture
	clientHost, serverHost *Host
	violations             []error
}

// inLab runs a test in a bubble, and fails it for violations that it left unclaimed.
func inLab(t *testing.T, cfg Config, test func(*lab)) {
	synctest.Test(t, func(t *testing.T) {
		l := &lab{}
		t.Cleanup(func() { assert.Empty(t, l.violations) })
		cfg.OnViolation = func(err error) { l.violations = append(l.violations, err) }
		f := NewFabric(t, cfg)
		l.clientHost, l.serverHost = f.Host(clientAddr), f.Host(serverAddr)
		l.fixture = newFixture(t, Rig{Client: l.clientHost, Server: l.serverHost, Addr: serverAddr})
		test(l)
	})
}

func (l *lab) claim(text string) {
	l.t.Helper()
	require.Len(l.t, l.violations, 1)
	require.ErrorContains(l.t, l.violations[0], text)
	l.violations = nil
}

// settle lets every delay and retry timeout pass.
func settle() {
	time.Sleep(time.Second)
	synctest.Wait()
}

func trySend(e *end, flags ibv.SendFlags, list ...ibv.SGE) error {
	_, err := e.qp.PostSend([]ibv.SendRequest{{Flags: flags, List: list}})
	return err
}

func tryRecv(e *end, sge ibv.SGE) error {
	_, err := e.postRecv([]ibv.RecvRequest{{SGE: sge}})
	return err
}

func tryOneSided(e *end, op ibv.Op, sge ibv.SGE) error {
	_, err := e.oneSided().PostOneSided([]ibv.OneSidedRequest{operation(op, ibv.RemoteAddr{}, sge)})
	return err
}

func whole(m ibv.MR) ibv.SGE { return ibv.SGE{Buf: m.Bytes(), Key: m.LocalKey()} }

func TestRefusedCalls(t *testing.T) {
	for _, c := range []struct {
		text string
		call func(client, server *end) error
	}{
		{"send queue full", func(c, _ *end) error {
			for range suiteDepth {
				c.post(ibv.OpProbe, ibv.SendSignaled)
			}
			return trySend(c, 0, c.buffer(1))
		}},
		{"receive queue full", func(c, s *end) error {
			burst(c, s, suiteDepth)
			return tryRecv(s, s.buffer(1))
		}},
		{"wrong local key", func(c, _ *end) error {
			return trySend(c, 0, ibv.SGE{Buf: c.buffer(1).Buf, Key: c.regions[0].Remote().Key})
		}},
		{"wrong local key", func(c, s *end) error { return tryRecv(c, s.buffer(1)) }},
		{"out of the range", func(c, _ *end) error {
			return trySend(c, 0, ibv.SGE{Buf: make([]byte, 8), Key: c.buffer(1).Key})
		}},
		{"without AccessLocalWrite", func(c, _ *end) error { return tryRecv(c, whole(c.region(8, 0))) }},
		{"without AccessLocalWrite", func(c, _ *end) error { return tryOneSided(c, ibv.OpRead, whole(c.region(8, 0))) }},
		{"inline message too large", func(c, _ *end) error { return trySend(c, ibv.SendInline, c.buffer(64), c.buffer(1)) }},
		{"too many SGEs", func(c, _ *end) error { return trySend(c, 0, c.buffer(1), c.buffer(1), c.buffer(1)) }},
		{"empty SGE", func(c, _ *end) error { return trySend(c, 0, c.buffer(1), c.buffer(0)) }},
		{"empty SGE", func(c, _ *end) error { return trySend(c, ibv.SendInline, c.buffer(0)) }},
		{"one SGE of 8 bytes", func(c, _ *end) error { return tryOneSided(c, ibv.OpFetchAdd, c.buffer(4)) }},
		{"not one-sided", func(c, _ *end) error { return tryOneSided(c, ibv.OpSend, c.buffer(4)) }},
		{"too early", func(_, s *end) error { return trySend(s, 0, s.buffer(1)) }},
		{"in it are posted", func(c, _ *end) error {
			c.offer(8)
			return c.regions[0].Close()
		}},
		{"in it are posted", func(c, s *end) error {
			s.offer(8)
			c.send([]byte("unpolled"))
			return c.regions[0].Deregister()
		}},
		{"CQ closed before", func(c, _ *end) error { return c.cq.Close() }},
		{"PD closed before", func(c, _ *end) error { return c.pd.Close() }},
		{"SRQ closed before", func(_, s *end) error { return s.srq.Close() }},
		{"endpoint closed before", func(c, _ *end) error { return c.endpoint.Close() }},
		{"PostSend after Close", func(c, _ *end) error {
			require.NoError(c.t, c.qp.Close())
			return trySend(c, 0, c.buffer(1))
		}},
		{"Poll after Close", func(c, _ *end) error {
			cq := c.cq
			c.expectNothing()
			c.close()
			_, err := cq.Poll(nil)
			return err
		}},
		{"the last Release", func(c, _ *end) error {
			dev := c.dev
			c.close()
			_, err := dev.AllocPD()
			return err
		}},
	} {
		t.Run(c.text, func(t *testing.T) {
			inLab(t, Config{}, func(l *lab) {
				l.server.wantSRQ = c.text == "SRQ closed before"
				require.ErrorContains(l.t, c.call(l.connect()), c.text)
				l.claim(c.text)
			})
		})
	}
}

func TestSendBeforeConnect(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		client := l.resolve()
		require.Error(l.t, trySend(client, 0, client.buffer(1)))
		l.claim("too early")
	})
}

func TestIWARPHasNoImmediates(t *testing.T) {
	inLab(t, Config{IWARP: true}, func(l *lab) {
		client, _ := l.connect()
		require.Error(l.t, tryOneSided(client, ibv.OpWriteImmediate, client.buffer(1)))
		l.claim("iWARP has no")
	})
}

func TestIWARPReadsIntoOneBuffer(t *testing.T) {
	inLab(t, Config{IWARP: true}, func(l *lab) {
		client, _, region := l.target(fullAccess)
		read := operation(ibv.OpRead, region.Remote(), client.buffer(1), client.buffer(1))
		_, err := client.oneSided().PostOneSided([]ibv.OneSidedRequest{read})
		require.Error(l.t, err)
		l.claim("over MaxReadSGE")
	})
}

func TestSendWithoutReceive(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		l.params.RNRRetry = 0
		client, _ := l.connect()
		client.fails(client.send([]byte("x")), ibv.StatusRNRRetryExceeded)
		l.claim("without a posted receive")
	})
	inLab(t, Config{IWARP: true}, func(l *lab) {
		client, server := l.connect()
		client.succeeds(client.send([]byte("x")), ibv.OpSend)
		l.hear(client.events, ibv.EventDisconnected)
		l.hear(server.events, ibv.EventDisconnected)
		l.claim("without a posted receive")
	})
}

func TestCQOverrun(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		client, _ := l.connect()
		require.NoError(l.t, client.cq.(ibv.ResizableCQ).Resize(2))
		for range 3 {
			client.post(ibv.OpProbe, ibv.SendSignaled)
		}
		l.claim("CQ overrun")
		_, err := client.cq.Poll(nil)
		require.Error(l.t, err)
	})
}

func TestChangedSendBuffer(t *testing.T) {
	for delay, changed := range map[time.Duration]int{0: 999, time.Millisecond: 500} {
		inLab(t, Config{MaxDelay: delay}, func(l *lab) {
			client, server := l.connect()
			r, sge := server.offer(1000), client.buffer(1000)
			id := client.post(ibv.OpSend, ibv.SendSignaled, sge)
			sge.Buf[changed] = 1
			client.outcome(id)
			l.claim("changed while the device owned it")
			assert.Equal(l.t, delay > 0, r.Buf[changed] == 1, "the buffer is read late")
		})
	}
}

func TestReleaseBeforeObjects(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		dev, err := l.clientHost.OpenDevice("")
		require.NoError(l.t, err)
		pd, err := dev.AllocPD()
		require.NoError(l.t, err)
		dev.Release()
		l.claim("before its 1 PDs")
		require.NoError(l.t, pd.Close())
		dev.Release()
		dev.Release()
		l.claim("does not hold")
	})
}

func TestConcurrentCalls(t *testing.T) {
	for name, prepare := range map[string]func(*end) (*atomic.Int32, func() error){
		"concurrent CQ.Poll": func(e *end) (*atomic.Int32, func() error) {
			return &e.cq.(*cq).activeCalls, func() error { _, err := e.cq.Poll(nil); return err }
		},
		"one send queue": func(e *end) (*atomic.Int32, func() error) {
			return &e.qp.(*qp).activeCalls, func() error { _, err := e.qp.PostSend(nil); return err }
		},
		"one receive queue": func(e *end) (*atomic.Int32, func() error) {
			return &e.qp.(*qp).rq.activeCalls, func() error { _, err := e.qp.PostRecv(nil); return err }
		},
	} {
		inLab(t, Config{}, func(l *lab) {
			client, _ := l.connect()
			activeCalls, call := prepare(client)
			// Holding the lock keeps both calls under way.
			var calls sync.WaitGroup
			l.clientHost.f.mu.Lock()
			calls.Go(func() { _ = call() })
			calls.Go(func() { _ = call() })
			for activeCalls.Load() < 2 {
				runtime.Gosched()
			}
			l.clientHost.f.mu.Unlock()
			calls.Wait()
			l.claim(name)
		})
	}
	inLab(t, Config{}, func(l *lab) {
		cq := l.resolve().cq
		go func() { _ = cq.Wait() }()
		synctest.Wait()
		require.Error(l.t, cq.Wait())
		l.claim("concurrent CQ.Wait")
	})
}

type recordingT struct {
	testing.TB
	failures []string
}

func (t *recordingT) Errorf(format string, args ...any) {
	t.failures = append(t.failures, fmt.Sprintf(format, args...))
}

func TestLeakFailsTheTest(t *testing.T) {
	var recorder recordingT
	synctest.Test(t, func(t *testing.T) {
		recorder.TB = t
		h := NewFabric(&recorder, Config{Seed: 7}).Host(clientAddr)
		dev, err := h.OpenDevice("")
		require.NoError(t, err)
		_, err = dev.AllocPD()
		require.NoError(t, err)
		late, err := dev.CreateCQ(ibv.CQConfig{Entries: 1})
		require.NoError(t, err)
		time.AfterFunc(2*time.Second, func() { _ = late.Close() })
	})
	require.Len(t, recorder.failures, 1)
	assert.Contains(t, recorder.failures[0], "left open at the end of the test: 1 device, 1 PD:")
	assert.Contains(t, recorder.failures[0], "seed 7")
}

func TestLimits(t *testing.T) {
	inLab(t, Config{MaxQP: 1, MaxCQEntries: suiteEntries, Memlock: 1 << 20, MaxInline: 16}, func(l *lab) {
		t, client := l.t, l.resolve()
		assert.True(t, client.attr.PinsMemory)
		assert.Equal(t, 16, client.qp.MaxInline())
		assert.EqualValues(t, suiteMemory+suiteEntries*cqeSize+pageSize, l.clientHost.Counters().PinnedBytes)
		_, err := client.pd.AllocMR(1<<20-suiteMemory, 0)
		require.ErrorIs(t, err, syscall.ENOMEM)
		_, err = client.pd.(ibv.ManualPD).CreateQP(client.qpConfig())
		require.ErrorIs(t, err, syscall.ENOMEM)
		_, err = client.dev.CreateCQ(ibv.CQConfig{Entries: suiteEntries + 1})
		require.ErrorIs(t, err, syscall.EINVAL)
		client.close()
		assert.Zero(t, l.clientHost.Counters().PinnedBytes)
	})
}
