package negotiate

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// A feed is a connection whose bytes go one way only.
type feed struct {
	t        *testing.T
	from, to net.Conn
}

func newFeed(t *testing.T, client, server net.Conn, writer string, halfClosed bool) feed {
	f := feed{t, client, server}
	if writer == "server" {
		f = feed{t, server, client}
	}
	require.NoError(t, f.from.SetDeadline(time.Now().Add(patience)))
	require.NoError(t, f.to.SetDeadline(time.Now().Add(patience)))
	if halfClosed {
		require.NoError(t, f.to.(TCPMethods).CloseWrite())
		_, err := f.from.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
	}
	return f
}

// awaitCarrier keeps up traffic until one write has arrived wholly by transport.
func (f feed) awaitCarrier(transport Transport) {
	f.t.Helper()
	for i, deadline := 0, time.Now().Add(patience/3); ; i++ {
		before, sent := statsOf(f.to).TCPBytesReceived, bytes.Repeat([]byte{byte(i)}, 100)
		require.NoError(f.t, send(f.from, sent...))
		requireNext(f.t, f.to, sent...)
		if byTCP := statsOf(f.to).TCPBytesReceived != before; byTCP == (transport == TCP) {
			return
		}
		require.True(f.t, time.Now().Before(deadline), "writer: %v; reader: %v", FallbackOf(f.from), FallbackOf(f.to))
		time.Sleep(2 * time.Millisecond)
	}
}

func TestPathReturnsToTrafficInOneDirection(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for _, writer := range eitherEnd {
		for _, halfClosed := range []bool{false, true} {
			for name, o := range outages {
				for _, end := range eitherEnd {
					run(fmt.Sprint("the ", writer, " writes, half closed ", halfClosed, ", ", name, " at the ", end), func(t *testing.T) {
						c := newCluster(t, ibvtest.Config{RetryTimeout: time.Second})
						l := newLink(c.node(1), c.node(1))
						client, server := l.client.connect(l.ln, l.cfg)
						f := newFeed(t, client, server, writer, halfClosed)
						f.awaitCarrier(RDMA)
						o.strike(l.ends()[end])
						for len(l.client.stack(RDMA).Streams()) > 0 { // so that only a new path will do
							f.awaitCarrier(TCP)
							time.Sleep(2 * time.Millisecond)
						}
						o.repair(l.ends()[end])
						f.awaitCarrier(RDMA)
					})
				}
			}
		}
	}
}

func TestConnectionLearnsOfAPortThatWasDownAtItsDial(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for _, name := range []string{"removal", "port down"} {
		run(name, func(t *testing.T) {
			c := newCluster(t, ibvtest.Config{RetryTimeout: time.Second})
			l, o := newLink(c.node(1), c.node(2)), outages[name]
			l.dial().finish()
			secondPort := node{adapter: l.server.adapter, addrs: l.server.addrs[1:]}
			o.strike(secondPort)
			allowed := negotiator(l.ln).cfg.Stream.Path
			require.Eventually(t, func() bool { return len(l.server.fabricAddrs(allowed).active) == 1 }, patience, 10*time.Millisecond)
			e := l.dial()
			e.awaitCarrier(RDMA)
			o.repair(secondPort)
			o.strike(l.server)
			e.until(func() bool { return portOf(e.server) == "sim1/1" && TransportOf(e.server) == RDMA })
			e.finish()
		})
	}
}

func TestSHMReturnsToTrafficInOneDirection(t *testing.T) {
	for _, writer := range eitherEnd {
		for _, halfClosed := range []bool{false, true} {
			t.Run(fmt.Sprint("the ", writer, " writes, half closed ", halfClosed), func(t *testing.T) {
				dialer := newProcess(t, HostConfig{SHM: newSHM(t)})
				client, server := dialer.connect(newProcess(t, HostConfig{SHM: newSHM(t)}).listen(ListenConfig{}), patient)
				f := newFeed(t, client, server, writer, halfClosed)
				f.awaitCarrier(SHM)
				dialer.breakPaths(SHM)
				f.awaitCarrier(SHM)
			})
		}
	}
}

func TestPathThatOutlastsAnOutageStillCountsAsLoad(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	l := newLink(c.node(1), c.node(1))
	e, ports := l.dial(), pair{l.client.addrs[0], l.server.addrs[0]}
	e.awaitCarrier(RDMA)
	for range maxJoins { // no other path can take its place
		l.client.pairs.joinsTo(ports.remote) <- struct{}{}
	}
	inject(ibv.EventPortDown)(l.client)
	e.until(func() bool { return !l.client.pairs.proven(ports) })
	inject(ibv.EventPortUp)(l.client)
	e.awaitCarrier(RDMA)
	l.client.pairs.mu.Lock()
	load := l.client.pairs.load[ports.local]
	l.client.pairs.mu.Unlock()
	require.Equal(t, 1, load)
	e.finish()
}
