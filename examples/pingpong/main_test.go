package main

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func mustParse(t *testing.T, args string) options {
	opts, err := parseOptions(strings.Fields(args), io.Discard)
	require.NoError(t, err)
	return opts
}

func tcpPair(t *testing.T) (client, server net.Conn) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	client, err = net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	server, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func newHost(f *ibvtest.Fabric, last byte) *ibvtest.Host {
	return f.Host(netip.AddrFrom4([4]byte{10, 0, 0, last}))
}

type outcome struct {
	host   *ibvtest.Host
	output strings.Builder
	err    error
}

// match runs both ends. The failure of one stops the other.
func match(t *testing.T, cfg ibvtest.Config, clientArgs, serverArgs string) (client, server *outcome) {
	// On one core, two polling ends spend a time slice on each message.
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	fabric := ibvtest.NewFabric(t, cfg)
	var ends sync.WaitGroup
	start := func(last byte, opts options, conn net.Conn) *outcome {
		o := &outcome{host: newHost(fabric, last)}
		ends.Go(func() {
			defer conn.Close()
			if o.err = run(ctx, o.host, opts, func() (net.Conn, error) { return conn, nil }, &o.output); o.err != nil {
				cancel()
			}
		})
		return o
	}
	dialed, accepted := tcpPair(t)
	client, server = start(1, mustParse(t, clientArgs+" server"), dialed), start(2, mustParse(t, serverArgs), accepted)
	ends.Wait()
	return client, server
}

func TestAgainstItself(t *testing.T) {
	for _, args := range []string{
		"-q 1", "-q 1 -x rc -r 1", "-q 1 -x srq -g 0", "-q 16 -r 16", "-q 16 -r 40 -m 4096 -l 3 -d sim0", "-q 256 -g 0",
	} {
		for mode, cfg := range map[string]ibvtest.Config{"": {}, " -e": {MaxDelay: 20 * time.Microsecond, Seed: 1}} {
			t.Run(args+mode, func(t *testing.T) {
				args := args + mode + " -n 100 -s 1000"
				client, server := match(t, cfg, args, args)
				for _, end := range []*outcome{client, server} {
					require.NoError(t, end.err)
					assert.Regexp(t, `\n200000 bytes in [\d.]+ seconds = [\d.]+ Mbit/sec\n100 iters in [\d.]+ seconds = [\d.]+ usec/iter\n`, end.output.String())
					counters := end.host.Counters()
					assert.EqualValues(t, 100, counters.Sends)
					assert.EqualValues(t, 100*1000, counters.Bytes)
					assert.Zero(t, counters.RNRs)
					if mode == "" {
						assert.Zero(t, counters.Arms)
					}
				}
			})
		}
	}
}

func TestOnEveryAdapter(t *testing.T) {
	for _, p := range ibvtest.Personalities() {
		if p.Config.IWARP {
			continue // It has no manual QPs.
		}
		t.Run(p.Name, func(t *testing.T) {
			const args = "-e -q 4 -r 4 -n 100 -s 8"
			client, server := match(t, p.Config, args, args)
			for _, end := range []*outcome{client, server} {
				require.NoError(t, end.err)
				assert.EqualValues(t, 100*8, end.host.Counters().Bytes)
				assert.Zero(t, end.host.Counters().RNRs)
			}
		})
	}
}

func TestEndsThatDisagree(t *testing.T) {
	for _, c := range []struct{ client, server, want string }{
		{"-q 4", "-q 8", "the peer has 4 QPs and this end 8"},
		{"-q 4", "-q 1", "the peer has 4 QPs and this end 1"},
		{"-g 0", "", "give -g to both or neither"},
		{"-s 10 -e", "-s 20 -e", "the peer sent 10 bytes, not 20"},
	} {
		client, server := match(t, ibvtest.Config{}, c.client, c.server)
		assert.Error(t, client.err)
		assert.ErrorContains(t, server.err, c.want)
	}
}

func TestUnsuitableDevice(t *testing.T) {
	for _, c := range []struct {
		cfg        ibvtest.Config
		args, want string
	}{
		{ibvtest.Config{}, "-d other", `"other"`},
		{ibvtest.Config{}, "-i 2", "-i 2"},
		{ibvtest.Config{}, "-g 9", "-g 9"},
		{ibvtest.Config{IWARP: true}, "", "no LID"},
		{ibvtest.Config{}, "-r 40000", "create an SRQ"},
		{ibvtest.Config{MaxQP: 3}, "", "create QP 4 of 16"},
	} {
		host := newHost(ibvtest.NewFabric(t, c.cfg), 1)
		err := run(t.Context(), host, mustParse(t, c.args), func() (net.Conn, error) { return nil, syscall.ECONNREFUSED }, io.Discard)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestLimitEventRefills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := ibvtest.NewFabric(t, ibvtest.Config{})
		client, server := &player{options: mustParse(t, "-q 1 -r 20 -n 1 -e server")}, &player{options: mustParse(t, "-q 1 -r 20 -n 1 -e")}
		for i, p := range []*player{client, server} {
			defer func() { assert.NoError(t, p.close()) }()
			require.NoError(t, p.open(newHost(fabric, byte(i+1))))
		}
		require.NoError(t, client.connect(server.local))
		require.NoError(t, server.connect(client.local))
		for range 50 {
			go func() { assert.NoError(t, server.play(t.Context())) }()
			require.NoError(t, client.play(t.Context()))
			synctest.Wait() // for the events too
			server.lanes[0].awaited = receiveID
			// The 11th receive raises the event, and the 12th at the latest hears it.
			require.Less(t, server.consumed, 12)
		}
		assert.Equal(t, 4, server.limitEvents)
	})
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]string{
		"-p 65536": "-p is 65536", "-i 0": "-i is 0", "-s 0": "-s is 0", "-m 1500": "-m is 1500", "-q 0": "-q is 0",
		"-q 257": "-q is 257", "-r 15": "each of the 16 QPs", "-n -1": "-n is -1", "-l 16": "-l is 16", "-g -2": "-g is -2",
		"-x ud": `-x is "ud"`, "-x rc": "needs -q 1", "-n many": "invalid value", "-z": "not defined", "a -e b": "one host",
	} {
		var complaints strings.Builder
		_, err := parseOptions(strings.Fields(args), &complaints)
		assert.ErrorContains(t, err, want)
		assert.Contains(t, complaints.String(), want)
	}
	assert.Equal(t, mustParse(t, "-e -q 2 host"), mustParse(t, "-e host -q 2"))
}

// The records are spelled out, as the stock programs write them.
var (
	ours       = address{lid: 0x1a, qp: 0x2b, psn: 0xabcdef, gid: ibv.GID{10: 0xff, 0xff, 10, 0, 0, 1}}
	theirs     = address{lid: 0xffff, qp: 0x11, psn: 1, gid: ibv.GID{0xfe, 0x80, 15: 2}}
	ourRecord  = "001a:00002b:abcdef:00000000000000000000ffff0a000001\x00"
	peerRecord = "ffff:000011:000001:fe800000000000000000000000000002\x00"
	padding    = strings.Repeat("0000:000000:000000:00000000000000000000000000000000\x00", 255)
)

func TestStockExchanges(t *testing.T) {
	// A script's even steps are what the peer writes, and its odd ones what it expects.
	for name, c := range map[string]struct {
		role   func(*exchange) error
		script []string
	}{
		"rc client":           {(*exchange).asServer, []string{peerRecord, ourRecord, "done\x00"}},
		"srq client":          {(*exchange).asServer, []string{peerRecord + padding, ourRecord + padding, "done\x00"}},
		"rc server":           {func(x *exchange) error { return x.asClient(rc) }, []string{"", ourRecord, peerRecord, "done\x00"}},
		"srq server":          {func(x *exchange) error { return x.asClient(srq) }, []string{"", ourRecord + padding, peerRecord + padding, "done\x00"}},
		"detected srq server": {func(x *exchange) error { return x.asClient(detect) }, []string{"", ourRecord + padding, peerRecord + padding, "done\x00"}},
	} {
		t.Run(name, func(t *testing.T) {
			conn, peer := tcpPair(t)
			var connected []address
			result := make(chan error, 1)
			go func() {
				defer conn.Close()
				result <- c.role(newExchange(conn, []address{ours}, func(remote []address) error { connected = remote; return nil }))
			}()
			for i, text := range c.script {
				if i%2 == 0 {
					_, err := io.WriteString(peer, text)
					require.NoError(t, err)
					continue
				}
				got := make([]byte, len(text))
				_, err := io.ReadFull(peer, got)
				require.NoError(t, err)
				require.Equal(t, text, string(got))
			}
			rest, err := io.ReadAll(peer)
			require.NoError(t, err)
			assert.Empty(t, rest)
			require.NoError(t, <-result)
			assert.Equal(t, []address{theirs}, connected)
		})
	}
}

func TestDetectsRCServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, peer := net.Pipe()
		go func() {
			defer conn.Close()
			assert.NoError(t, newExchange(conn, []address{ours}, func([]address) error { return nil }).asClient(detect))
		}()
		_, err := io.ReadFull(peer, make([]byte, recordSize))
		require.NoError(t, err)
		_, err = io.WriteString(peer, peerRecord)
		require.NoError(t, err)
		rest, err := io.ReadAll(peer)
		require.NoError(t, err)
		assert.Equal(t, "done\x00", string(rest))
	})
}

func TestMalformedPeer(t *testing.T) {
	for text, want := range map[string]string{
		"":                                "0 of 1 addresses",
		peerRecord[:20]:                   "unexpected EOF",
		strings.Repeat("\x1b[2J", 13):     `"\x1b[2J`,
		"g" + peerRecord[1:]:              "not LID:QPN:PSN:GID",
		padding[:recordSize]:              "the peer has 0 QPs",
		peerRecord:                        "did not confirm",
		peerRecord + peerRecord:           "2 of 256 addresses",
		peerRecord + padding + "nope\x00": `confirmed with "nope\x00"`,
	} {
		conn, peer := tcpPair(t)
		_, err := io.WriteString(peer, text)
		require.NoError(t, err)
		require.NoError(t, peer.(*net.TCPConn).CloseWrite())
		assert.ErrorContains(t, newExchange(conn, []address{ours}, func([]address) error { return nil }).asServer(), want)
	}
}
