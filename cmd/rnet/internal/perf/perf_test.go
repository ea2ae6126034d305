package perf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func listen(t *testing.T) (net.Listener, Target) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	at := endpoint.Address{Network: "tcp", HostPort: ln.Addr().String()}
	return ln, TargetAt(at, endpoint.Options{Transports: []rnet.Transport{rnet.TCP}})
}

func serve(t *testing.T, s *Server) Target {
	ln, target := listen(t)
	t.Cleanup(s.Start(t.Context(), ln))
	return target
}

func open(t *testing.T, target Target, req Request) (rnet.Conn, error) {
	conn, _, err := target.Open(t.Context(), req)
	if err == nil {
		t.Cleanup(func() { _ = conn.Close() })
	}
	return conn, err
}

func TestServerRefusesBadRequests(t *testing.T) {
	target := serve(t, new(Server))
	for want, req := range map[string]Request{
		"operation 99":      {Op: 99},
		"size of 0":         {Op: OpEcho},
		"size of 4194305":   {Op: OpSource, Size: MaxSize + 1},
		"duration of 11m":   {Op: OpSink, Duration: 11 * time.Minute},
		"duration of -1ns":  {Op: OpSink, Duration: -1},
		"does not offer th": {Op: OpSide, Side: SideNoSRQ},
	} {
		_, err := target.Ask(t.Context(), req)
		assert.ErrorContains(t, err, want)
	}
}

func TestServerBoundsConnections(t *testing.T) {
	target := serve(t, &Server{MaxConns: 1})
	first, err := open(t, target, Request{Op: OpSink})
	require.NoError(t, err)
	_, err = open(t, target, Request{Op: OpSink})
	require.Error(t, err)
	require.NoError(t, FinishSink(first, 0))
}

func TestTrialsInARowFitTheLimits(t *testing.T) {
	target := serve(t, &Server{MaxConns: 4})
	for i := range 60 {
		trial := Trial{Targets: []Target{target}, Mode: []Mode{Latency, Rate, Rate}[i%3], Reverse: i%3 == 2, Size: 64, Parallel: 4}
		_, err := trial.Run(t.Context())
		require.NoError(t, err)
		_, err = target.Ask(t.Context(), Request{Op: OpDescribe})
		require.NoError(t, err)
	}
}

func TestSilentServerIsNotAwaitedForTheWholeTest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := net.Pipe()
		defer client.Close()
		go func() { _, _ = io.Copy(io.Discard, server) }()
		start := time.Now()
		_, err := begin(client, Request{Op: OpSink, Duration: time.Hour}, 3*time.Second)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.ErrorContains(t, err, "no reply in 3s")
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

func TestServerBoundsMemory(t *testing.T) {
	s := new(Server)
	s.memory.Store(maxBufferMemory - MaxSize)
	target := serve(t, s)
	_, err := open(t, target, Request{Op: OpEcho, Size: MaxSize})
	require.NoError(t, err)
	_, err = open(t, target, Request{Op: OpEcho, Size: 1})
	require.ErrorContains(t, err, "MiB of buffers")
}

func TestSinkFindsAWrongByte(t *testing.T) {
	conn, err := open(t, serve(t, new(Server)), Request{Op: OpSink, Check: true})
	require.NoError(t, err)
	data := bytes.Clone(new(Pattern).Next(2 << 20))
	data[1_500_000]++
	_, err = conn.Write(data)
	require.NoError(t, err)
	assert.ErrorContains(t, FinishSink(conn, int64(len(data))), "byte 1500000")
}

func TestClientFindsWrongBytes(t *testing.T) {
	for _, trial := range []Trial{{Mode: Latency}, {Mode: Throughput, Reverse: true}} {
		ln, target := listen(t)
		go func() {
			if conn, err := ln.Accept(); err == nil {
				defer conn.Close()
				_ = writeReply(conn, nil, nil)
				_, _ = conn.Write(make([]byte, 64))
				_, _ = io.Copy(io.Discard, conn)
			}
		}()
		trial.Targets, trial.Size, trial.Check, trial.Duration = []Target{target}, 64, true, time.Minute
		_, err := trial.Run(t.Context())
		assert.ErrorContains(t, err, "data check failed")
	}
}

func TestPeersTextIsQuotedAndBounded(t *testing.T) {
	read := func(header replyHeader, body string) error {
		reply, _ := binary.Append([]byte(magic), binary.BigEndian, header)
		_, err := readReply(bytes.NewReader(append(reply, body...)))
		return err
	}
	assert.EqualError(t, read(replyHeader{true, 5}, "\x1b[2J\n"), `the server says "\x1b[2J\n"`)
	assert.ErrorContains(t, read(replyHeader{false, 1 << 31}, ""), "over the limit")
	_, err := readRequest(bytes.NewReader(bytes.Repeat([]byte("\n"), 100)))
	assert.ErrorContains(t, err, `"\n\n`)
}

func TestRefusalThatStartsAsItsRequestIsNoEcho(t *testing.T) {
	request, _ := binary.Append([]byte(magic), binary.BigEndian, Request{Op: OpEcho, Start: 4 << 16})
	var reply bytes.Buffer
	_ = writeReply(&reply, nil, errors.New("full"))
	require.Equal(t, request[:13], reply.Bytes()[:13])
	_, err := readFirstReply(&reply, request)
	assert.EqualError(t, err, `the server says "full"`)
}
