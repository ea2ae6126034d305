package negotiate

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/anchor"
)

// sendInPieces writes, or commits loans, of any size.
func sendInPieces(conn *anchor.Handle, data []byte) error {
	for len(data) > 0 {
		piece := data[:min(len(data), 1+rand.N(1<<rand.N(19)))]
		if rand.N(3) > 0 {
			if _, err := conn.Write(piece); err != nil {
				return err
			}
			data = data[len(piece):]
			continue
		}
		lent, err := conn.Borrow()
		if err != nil {
			return err
		}
		n, err := lent.Commit(copy(lent.Bytes, piece))
		if data = data[n:]; err != nil {
			return err
		}
	}
	return nil
}

// receiveInPieces reads or peeks up to the end. From the offset detach on it uses File, if that works.
func receiveInPieces(conn *anchor.Handle, detach int) ([]byte, error) {
	var got bytes.Buffer
	for {
		var err error
		switch {
		case got.Len() >= detach:
			if file, err := conn.File(); err == nil {
				defer file.Close()
				_, err = got.ReadFrom(file)
				return got.Bytes(), err
			}
			_, err = got.ReadFrom(conn)
			return got.Bytes(), err
		case rand.N(3) > 0:
			_, err = io.CopyN(&got, struct{ io.Reader }{conn}, 1+rand.N[int64](100_000))
		default:
			lent, peekErr := conn.Peek()
			if err = peekErr; err == nil {
				n, _ := got.Write(lent.Bytes)
				err = lent.Release(n)
			}
		}
		if errors.Is(err, io.EOF) {
			return got.Bytes(), nil
		} else if err != nil {
			return nil, err
		}
	}
}

func TestALinkThatIsShedAtAnyMomentLosesNoByte(t *testing.T) {
	data := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	hosts := []process{newPeer(t), newPeer(t)}
	ln := hosts[1].listen(ListenConfig{})
	for range 40 {
		var round sync.WaitGroup
		var ends [3][2]net.Conn
		for i := range ends {
			ends[i][i%2], ends[i][1-i%2] = hosts[0].connect(ln, patient)
		}
		for _, pair := range ends {
			sender, receiver := pair[0].(*anchor.Handle), pair[1].(*anchor.Handle)
			sent, detach := data[:rand.N(len(data)>>rand.N(10))], len(data)
			if rand.N(8) == 0 {
				detach = rand.N(len(sent) + 1)
			}
			require.NoError(t, errors.Join(sender.SetDeadline(time.Now().Add(patience)), receiver.SetDeadline(time.Now().Add(patience))))
			round.Go(func() {
				assert.NoError(t, sendInPieces(sender, sent))
				assert.NoError(t, sender.Close())
			})
			round.Go(func() {
				got, err := receiveInPieces(receiver, detach)
				assert.NoError(t, err)
				assert.True(t, bytes.Equal(sent, got), "%d bytes of %d, with File at %d", len(got), len(sent), detach)
				assert.NoError(t, receiver.Close())
			})
		}
		time.Sleep(rand.N(3 * time.Millisecond))
		hosts[rand.N(2)].shed(1)
		round.Wait()
	}
	require.Zero(t, hosts[0].anchored.Moves()["failed"]+hosts[1].anchored.Moves()["failed"])
}

func TestALinkIsKeptForAConnectionWhoseAnchorHasDied(t *testing.T) {
	client, server, cfg := newPeer(t), newPeer(t), patient
	var socket int
	cfg.Net.Control = onSocket(func(fd int) error {
		socket = fd
		return nil
	})
	e := client.dialEcho(server.listen(ListenConfig{}), cfg)
	e.awaitCarrier(SHM)
	require.Len(t, append(client.peers(), server.peers()...), 2)

	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	require.Zero(t, errno)
	e.until(func() bool { return len(client.peers())+len(server.peers()) == 0 })
	require.Empty(t, append(client.shed(1), server.shed(1)...))
	e.finish()
}
