//go:build linux

package rnet_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func onEachLender(t *testing.T, test func(t *testing.T, client, server *rnet.LendingConn)) {
	for _, transport := range []rnet.Transport{rnet.TCP, rnet.SHM} {
		t.Run(transport.String(), func(t *testing.T) {
			client, server := connectOver(t, transport)
			lending := rnet.Lending(client)
			require.Equal(t, transport, rnet.TransportOf(lending))
			require.Same(t, lending, rnet.Lending(lending))
			for _, end := range []net.Conn{client, server} {
				require.Equal(t, transport == rnet.SHM, rnet.Lending(end).Conn == end, "only TCP needs a copier")
			}
			test(t, lending, rnet.Lending(server))
		})
	}
}

func writeInBothStyles(conn *rnet.LendingConn, data []byte) (err error) {
	random := rand.New(rand.NewPCG(1, 1))
	for n := 0; len(data) > 0 && err == nil; data = data[n:] {
		next := data[:min(len(data), 1+random.IntN(50_000))]
		var b rnet.SendBuffer
		if random.IntN(2) == 0 {
			n, err = conn.Write(next)
		} else if b, err = conn.Borrow(); err == nil {
			n, err = b.Commit(copy(b.Bytes, next))
		} else {
			return err
		}
	}
	return err
}

func TestLoansMixWithReadAndWrite(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		want := make([]byte, 4<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(want)
		written := make(chan error, 1)
		go func() {
			written <- writeInBothStyles(client, want)
			client.Close()
		}()

		var got []byte
		random := rand.New(rand.NewPCG(2, 2))
		for len(got) < len(want) {
			if random.IntN(2) == 0 {
				p := make([]byte, 1+random.IntN(20_000))
				n, err := server.Read(p)
				require.NoError(t, err)
				got = append(got, p[:n]...)
				continue
			}
			b, err := server.Peek()
			require.NoError(t, err)
			n := random.IntN(len(b.Bytes) + 1)
			got = append(got, b.Bytes[:n]...)
			require.NoError(t, b.Release(n))
		}
		require.NoError(t, <-written)
		assert.Equal(t, want, got)
		_, err := server.Peek()
		assert.Equal(t, io.EOF, err)
	})
}

func TestSecondReleaseDoesNotWaitForAReader(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		require.NoError(t, errOf(client.Write([]byte("a"))))
		in, err := server.Peek()
		require.NoError(t, err)
		require.NoError(t, in.Release(1))

		read := testbed.Go(func() error { return errOf(server.Read(make([]byte, 1))) })
		time.Sleep(10 * time.Millisecond) // lets it block, and the test holds if it has not
		assert.ErrorIs(t, testbed.Await(t, testbed.Go(func() error { return in.Release(1) })), rnet.ErrReturned)
		require.NoError(t, errOf(client.Write([]byte("b"))))
		require.NoError(t, testbed.Await(t, read))
	})
}

func errOf[N int | int64](_ N, err error) error { return err }

func TestWriteBuffersIsOneWriteThroughALender(t *testing.T) {
	client, _ := connectOver(t, rnet.SHM)
	before, _ := rnet.StatsOf(client)
	require.NoError(t, errOf(rnet.WriteBuffers(rnet.Lending(client), [][]byte{{1}, {2}, {3}})))
	after, _ := rnet.StatsOf(client)
	assert.EqualValues(t, 1, after.SegmentsSent-before.SegmentsSent)
}

// A shouter is a wrapper that has the methods for loans only by embedding.
type shouter struct{ *rnet.LendingConn }

func (s shouter) Write(p []byte) (int, error) { return s.LendingConn.Write(bytes.ToUpper(p)) }

func TestLoansGoThroughAWrappersOwnWrite(t *testing.T) {
	client, server := connectOver(t, rnet.SHM)
	out, err := rnet.Lending(shouter{rnet.Lending(client)}).Borrow()
	require.NoError(t, err)
	require.NoError(t, errOf(out.Commit(copy(out.Bytes, "hello"))))
	got := make([]byte, 5)
	require.NoError(t, errOf(io.ReadFull(server, got)))
	assert.Equal(t, "HELLO", string(got))
}

// A whisperer is a wrapper with a Read of its own.
type whisperer struct{ *rnet.LendingConn }

func (w whisperer) Read(p []byte) (int, error) {
	n, err := w.LendingConn.Read(p)
	copy(p, bytes.ToLower(p[:n]))
	return n, err
}

func TestCopyGoesThroughAWrappersOwnRead(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		require.NoError(t, errors.Join(errOf(client.Write([]byte("HELLO"))), client.CloseWrite()))
		var got bytes.Buffer
		require.NoError(t, errOf(io.Copy(&got, whisperer{server})))
		assert.Equal(t, "hello", got.String())
	})
}

func TestCopyGoesThroughTheWriteOfWhatWasWrapped(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		require.NoError(t, errOf(io.Copy(rnet.Lending(shouter{client}), io.LimitReader(bytes.NewBufferString("hello"), 5))))
		got := make([]byte, 5)
		require.NoError(t, errOf(io.ReadFull(server, got)))
		assert.Equal(t, "HELLO", string(got))
	})
}

func TestMisuseOfALoanIsAnError(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		out, err := client.Borrow()
		require.NoError(t, err)
		_, err = client.Borrow()
		assert.ErrorIs(t, err, rnet.ErrBorrowed)
		_, err = out.Commit(len(out.Bytes) + 1)
		assert.ErrorContains(t, err, "outside")
		_, err = out.Commit(copy(out.Bytes, "ab"))
		require.NoError(t, err)
		_, err = out.Commit(2)
		assert.ErrorIs(t, err, rnet.ErrReturned)

		in, err := server.Peek()
		require.NoError(t, err)
		_, err = server.Read(make([]byte, 1))
		assert.ErrorIs(t, err, rnet.ErrBorrowed)
		require.NoError(t, in.Release(1))
		assert.ErrorIs(t, in.Release(1), rnet.ErrReturned)

		require.NoError(t, server.SetDeadline(time.Unix(1, 0)))
		_, err = server.Peek()
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded, "a deadline beats waiting bytes")
		_, err = server.Borrow()
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, server.SetDeadline(time.Time{}))

		in, err = server.Peek()
		require.NoError(t, err)
		out, err = server.Borrow()
		require.NoError(t, err)
		require.NoError(t, server.Close())
		assert.Equal(t, "b", string(in.Bytes))
		assert.ErrorIs(t, in.Release(1), net.ErrClosed)
		_, err = out.Commit(1)
		assert.ErrorIs(t, err, net.ErrClosed)

		_, err = rnet.SendBuffer{}.Commit(0)
		assert.ErrorIs(t, err, rnet.ErrReturned)
		assert.ErrorIs(t, rnet.RecvBuffer{}.Release(0), rnet.ErrReturned)
	})
}

func TestPeekAtLeastJoinsWhatCameApart(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		data := testbed.Bytes(1, 2*rnet.MaxAtLeast+10)
		require.NoError(t, errOf(client.Write(data[:2000])))
		require.NoError(t, server.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
		_, err := server.PeekAtLeast(2001)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, server.SetReadDeadline(time.Time{}))

		written := testbed.Go(func() error { return errors.Join(errOf(client.Write(data[2000:])), client.CloseWrite()) })
		for _, size := range []int{2001, rnet.MaxAtLeast, rnet.MaxAtLeast - 2001} {
			in, err := server.PeekAtLeast(size)
			require.NoError(t, err)
			require.True(t, bytes.HasPrefix(in.Bytes, data[:size]))
			require.NoError(t, in.Release(size))
			data = data[size:]
		}
		require.NoError(t, testbed.Await(t, written))
		_, err = server.PeekAtLeast(11)
		require.Equal(t, io.ErrUnexpectedEOF, err)

		var rest bytes.Buffer
		require.NoError(t, errOf(io.Copy(&rest, server.Conn)))
		assert.Equal(t, data, rest.Bytes())
		_, err = server.PeekAtLeast(11)
		assert.Equal(t, io.EOF, err)
	})
}

func TestLoansKeepToTheirLengths(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, _ *rnet.LendingConn) {
		for _, n := range []int{-1, 0, rnet.MaxAtLeast + 1} {
			_, err := client.PeekAtLeast(n)
			require.ErrorContains(t, err, "outside 1 to 65536")
			_, err = client.BorrowAtLeast(n)
			require.ErrorIs(t, err, syscall.EINVAL)
		}
		out, err := client.Borrow()
		require.NoError(t, err)
		assert.Equal(t, 32<<10, cap(out.Bytes))
		require.NoError(t, errOf(out.Commit(0)))
		out, err = client.BorrowAtLeast(rnet.MaxAtLeast)
		require.NoError(t, err)
		assert.Equal(t, rnet.MaxAtLeast, cap(out.Bytes))
		require.NoError(t, errOf(out.Commit(0)))
	})
}

func TestLendingKeepsTheConnectionsMethods(t *testing.T) {
	onEachLender(t, func(t *testing.T, client, server *rnet.LendingConn) {
		require.NoError(t, errors.Join(client.SetNoDelay(true), client.SetKeepAlive(true), client.SetKeepAlivePeriod(time.Minute),
			client.SetKeepAliveConfig(net.KeepAliveConfig{}), client.SetLinger(-1), client.SetReadBuffer(1<<20), client.SetWriteBuffer(1<<20)))
		require.NoError(t, client.CloseRead())
		assert.Equal(t, io.EOF, errOf(client.Read(make([]byte, 1))))
		require.NoError(t, client.CloseWrite())
		assert.Equal(t, io.EOF, errOf(server.Read(make([]byte, 1))))
	})
	pipe, _ := net.Pipe()
	defer pipe.Close()
	assert.ErrorIs(t, rnet.Lending(pipe).CloseWrite(), errors.ErrUnsupported)
}
