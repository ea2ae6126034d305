//go:build linux

package rnet_test

import (
	"io"
	"math"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// growth returns a function that gives the change since this call.
func growth() func(rnet.Transport) rnet.TransportStats {
	runtime.GC() // a connection that an earlier test has dropped goes now
	before := rnet.ReadStats().Transports
	return func(transport rnet.Transport) rnet.TransportStats {
		was, now := before[transport.String()], rnet.ReadStats().Transports[transport.String()]
		return rnet.TransportStats{Conns: now.Conns - was.Conns, BytesSent: now.BytesSent - was.BytesSent, BytesReceived: now.BytesReceived - was.BytesReceived}
	}
}

func carry(t *testing.T, from, to net.Conn, size int) {
	t.Helper()
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		_, err := from.Write(make([]byte, size))
		assert.NoError(t, err)
	})
	_, err := io.ReadFull(to, make([]byte, size))
	assert.NoError(t, err)
}

func TestEachKindOfConnectionCountsOnceOnItsTransport(t *testing.T) {
	const size = 1_000_003
	for name, c := range map[string]struct {
		allowed []rnet.Transport
		on, off rnet.Transport
	}{
		"plain":    {[]rnet.Transport{rnet.TCP}, rnet.TCP, rnet.SHM},
		"anchored": {[]rnet.Transport{rnet.SHM, rnet.TCP}, rnet.SHM, rnet.TCP},
		"bare":     {[]rnet.Transport{rnet.SHM}, rnet.SHM, rnet.TCP},
	} {
		t.Run(name, func(t *testing.T) {
			grown := growth()
			client, server := connectOver(t, c.allowed...)
			carried := 0
			for ; grown(c.on).BytesSent == 0; carried += size + 10 { // the first bytes may take the anchor
				require.Less(t, carried, 100*size)
				carry(t, client, server, size)
				carry(t, server, client, 10)
			}
			assert.Equal(t, 2, grown(c.on).Conns)
			assert.Zero(t, grown(c.off).Conns)

			require.NoError(t, client.Close())
			_, err := server.Read(make([]byte, 1))
			require.ErrorIs(t, err, io.EOF)
			rnet.ReadStats() // the FIN is no byte
			require.NoError(t, server.Close())
			on, off := grown(c.on), grown(c.off)
			assert.Equal(t, [2]int{}, [2]int{on.Conns, off.Conns})
			assert.EqualValues(t, carried, on.BytesSent+off.BytesSent)
			assert.EqualValues(t, carried, on.BytesReceived+off.BytesReceived)
		})
	}
}

func TestAnAnchorsBytesCountWithNoReadingBeforeItsClose(t *testing.T) {
	client, server := connectOver(t, rnet.SHM, rnet.TCP)
	file, err := client.(interface{ File() (*os.File, error) }).File() // which ends the path
	require.NoError(t, err)
	require.NoError(t, file.Close())
	grown := growth()
	carry(t, client, server, 5000)
	require.NoError(t, client.Close())
	require.NoError(t, server.Close())
	assert.EqualValues(t, 5000, grown(rnet.TCP).BytesSent)
	assert.EqualValues(t, 5000, grown(rnet.TCP).BytesReceived)
}

func TestPlainBytesCountUpToTheLastReading(t *testing.T) {
	grown, unmeasured := growth(), rnet.ReadStats().Unmeasured
	client, server := connectOver(t, rnet.TCP)
	carry(t, client, server, 700)
	rnet.CountBytes(client)
	rnet.CountBytes(client)
	carry(t, client, server, 50)
	require.NoError(t, client.Close())
	require.NoError(t, server.Close())
	rnet.CountBytes(server)
	assert.Equal(t, rnet.TransportStats{BytesSent: 700}, grown(rnet.TCP))
	assert.Equal(t, unmeasured+1, rnet.ReadStats().Unmeasured, "the server's end")
}

func TestPlainBytesThatWaitToBeSentCount(t *testing.T) {
	grown := growth()
	client, _ := connectOver(t, rnet.TCP)
	var written int
	for err := error(nil); err == nil || written == 0; {
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		var n int
		n, err = client.Write(make([]byte, 1<<20))
		written += n
	}
	require.NoError(t, client.(rnet.Conn).CloseWrite())
	assert.EqualValues(t, written, grown(rnet.TCP).BytesSent)
}

func TestCountBytesLeavesOutStrangers(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	stranger, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer stranger.Close()
	grown := growth()
	_, err = stranger.Write([]byte("not ours"))
	require.NoError(t, err)
	for _, conn := range []net.Conn{stranger, nil, (*net.TCPConn)(nil), new(net.TCPConn)} {
		rnet.CountBytes(conn)
	}
	assert.Zero(t, grown(rnet.TCP))
}

// Readings overlap each other, blocked reads and closes.
func TestCountersNeverFallAndNoByteCountsTwice(t *testing.T) {
	const rounds, size = 60, 3000
	grown, done := growth(), make(chan struct{})
	var readers sync.WaitGroup
	for range 2 {
		readers.Go(func() {
			for last := rnet.ReadStats(); ; runtime.Gosched() {
				now := rnet.ReadStats()
				for name, is := range now.Transports {
					assert.GreaterOrEqual(t, is.BytesSent, last.Transports[name].BytesSent, name)
					assert.GreaterOrEqual(t, is.BytesReceived, last.Transports[name].BytesReceived, name)
				}
				assert.Equal(t, last.Unmeasured, now.Unmeasured)
				select {
				case <-done:
					return
				case <-time.After(50 * time.Microsecond):
					last = now
				}
			}
		})
	}
	for round := range rounds {
		client, server := connectOver(t, [][]rnet.Transport{{rnet.TCP}, {rnet.SHM, rnet.TCP}}[round%2]...)
		carry(t, client, server, size)
		for _, conn := range []net.Conn{client, server} {
			rnet.CountBytes(conn)
			assert.NoError(t, conn.Close())
		}
	}
	close(done)
	readers.Wait()
	assert.EqualValues(t, rounds*size, grown(rnet.TCP).BytesSent+grown(rnet.SHM).BytesSent)
	assert.EqualValues(t, rounds*size, grown(rnet.TCP).BytesReceived+grown(rnet.SHM).BytesReceived)
}

func TestBudgetsShowUseAndLimit(t *testing.T) {
	const amount = 1 << 40
	for name, r := range map[string]*ration.Ration{
		"descriptors": ration.Descriptors, "mappings": ration.Mappings, "memory": ration.Memory, "address_space": ration.AddressSpace,
	} {
		r.Charge(amount)
		budget := rnet.ReadStats().Budgets[name]
		r.Give(amount)
		assert.GreaterOrEqual(t, budget.Used, int64(amount), name)
		assert.Contains(t, []int64{r.Share(), math.MaxInt64}, budget.Limit, name)
	}
}
