package rnet_test

import (
	"io"
	"net"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestDroppedListenersAndConnectionsGiveEverythingBack(t *testing.T) {
	skipOnRealDevice(t)
	for _, network := range []string{"tcp", "shm"} {
		t.Run(network, func(t *testing.T) {
			leakcheck.Check(t)
			ln, err := rnet.Listen(network, "127.82.78.8:0")
			require.NoError(t, err)
			address, accepted := ln.Addr().String(), make(chan error)
			go func(ln net.Listener) {
				_, err := ln.Accept()
				accepted <- err
			}(ln)
			for range 5 { // a call that waits keeps its listener
				runtime.GC()
				runtime.Gosched()
			}
			conn, err := (&rnet.Dialer{NegotiationTimeout: patience}).Dial(network, address)
			require.NoError(t, err)
			requireTransport(t, rnet.SHM, conn)
			require.NoError(t, <-accepted)

			require.Eventually(t, func() bool {
				runtime.GC()
				again, err := rnet.Listen(network, address)
				return err == nil && again.Close() == nil
			}, patience, time.Millisecond)
		})
	}
}

// echoOnce echoes for the next client.
func echoOnce(t *testing.T, ln net.Listener) {
	conn, err := ln.Accept()
	if assert.NoError(t, err) {
		_, err = io.Copy(conn, conn)
		assert.NoError(t, err)
		assert.NoError(t, conn.Close())
	}
}

// requireEcho writes a megabyte before it reads, and closes conn.
func requireEcho(t *testing.T, conn net.Conn) {
	const size = 1 << 20
	_, err := conn.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, conn.(rnet.Conn).CloseWrite())
	n, err := io.Copy(io.Discard, conn)
	require.NoError(t, err)
	require.EqualValues(t, size, n)
	require.NoError(t, conn.Close())
}

func TestEchoInABubble(t *testing.T) {
	skipOnRealDevice(t)
	leakcheck.Check(t)
	outside := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")
	client, server := connect(t, rnet.Dialer{}, "tcp", outside.Addr().String(), outside)
	for _, c := range []struct {
		network string
		allowed []rnet.Transport
		want    rnet.Transport
	}{{"tcp", nil, rnet.TCP}, {"shm", nil, rnet.SHM}, {"tcp", []rnet.Transport{rnet.SHM, rnet.RDMA}, rnet.SHM}} {
		for range 5 {
			synctest.Test(t, func(t *testing.T) {
				ln := listen(t, rnet.ListenConfig{Transports: c.allowed}, c.network, "127.0.0.1:0")
				var serving sync.WaitGroup
				serving.Go(func() { echoOnce(t, ln) })
				conn, err := (&rnet.Dialer{Transports: c.allowed, Timeout: time.Minute}).Dial(c.network, ln.Addr().String())
				require.NoError(t, err)
				requireTransport(t, c.want, conn)
				requireEcho(t, conn)
				serving.Wait()
				if c.want == rnet.TCP {
					assert.ErrorContains(t, rnet.FallbackReason(conn), "synctest")
				} else {
					require.NoError(t, ln.Close())
				}
				time.Sleep(time.Hour) // nothing holds the clock back
			})
			requireDelivery(t, client, server)
		}
	}
}

func TestAcceptedConnectionOutlivesItsListenerInABubble(t *testing.T) {
	skipOnRealDevice(t)
	synctest.Test(t, func(t *testing.T) {
		ln := listen(t, rnet.ListenConfig{}, "shm", "127.0.0.1:0")
		client, server := connect(t, rnet.Dialer{}, "shm", ln.Addr().String(), ln)
		require.NoError(t, ln.Close())
		requireDelivery(t, client, server)

		// Neither a loan nor a failed call keeps the bubble from ending.
		_, err := client.Write([]byte("lent"))
		require.NoError(t, err)
		loan, err := rnet.Lending(server).Peek()
		require.NoError(t, err)
		require.NoError(t, server.Close())
		assert.Equal(t, "lent", string(loan.Bytes))
		_ = loan.Release(0)
		_, err = rnet.Dial("shm", closedPort(t))
		require.Error(t, err)
		_, err = rnet.Dial("rdma", closedPort(t))
		require.ErrorContains(t, err, "synctest")
	})
}

func TestBubbleUsesAListenerFromOutside(t *testing.T) {
	skipOnRealDevice(t)
	ln := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")
	for range 5 {
		synctest.Test(t, func(t *testing.T) {
			require.NoError(t, ln.(rnet.Listener).SetDeadline(time.Now().Add(time.Hour)))
			var serving sync.WaitGroup
			serving.Go(func() { echoOnce(t, ln) })
			conn, err := rnet.Dial("tcp", ln.Addr().String())
			require.NoError(t, err)
			requireEcho(t, conn)
			serving.Wait()
		})
	}
	client, _ := connect(t, rnet.Dialer{}, "tcp", ln.Addr().String(), ln)
	requireTransport(t, rnet.SHM, client)
}

func TestNegotiationIsNotCountedAsTheProgramsBytes(t *testing.T) {
	skipOnRealDevice(t)
	ln := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0")
	client, server := connect(t, rnet.Dialer{}, "tcp", ln.Addr().String(), ln)
	for _, conn := range []net.Conn{client, server} {
		stats, ok := rnet.StatsOf(conn)
		require.True(t, ok)
		assert.EqualValues(t, len("one two"), stats.BytesSent)
		assert.EqualValues(t, len("one two"), stats.BytesReceived)
	}
}
