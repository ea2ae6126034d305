package negotiate

import (
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// readRaw makes one read through RawConn. Like a pool's check, it waits only if told to.
func readRaw(t *testing.T, conn syscall.Conn, wait bool, beforeRead func()) (string, error) {
	raw, err := conn.SyscallConn()
	require.NoError(t, err)
	b, n := make([]byte, 2*greetingSize), 0
	if rawErr := raw.Read(func(fd uintptr) bool {
		beforeRead()
		n, err = unix.Read(int(fd), b)
		return !wait || err != unix.EAGAIN //nolint:errorlint // a bare errno
	}); rawErr != nil {
		return "", rawErr
	}
	return string(b[:max(n, 0)]), err
}

func TestDescriptorHidesALateGreeting(t *testing.T) {
	spawn := func() process { return newProcess(t, HostConfig{SHM: newSHM(t)}) }
	t.Run("it comes amid a raw read", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		_, err := readRaw(t, client, false, func() { require.NoError(t, send(s.tcp, s.encode()...)) })
		require.ErrorIs(t, err, unix.EAGAIN)
		require.NoError(t, send(s.tcp, 'x'))
		got, err := readRaw(t, client, true, func() {})
		require.NoError(t, err)
		assert.Equal(t, "x", got)
	})
	t.Run("a raw read keeps its deadline", func(t *testing.T) {
		_, client := startLateScript(t, SHM, spawn)
		require.NoError(t, client.SetReadDeadline(time.Now().Add(brief)))
		_, err := readRaw(t, client, true, func() {})
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	})
	t.Run("File waits for it", func(t *testing.T) {
		s, client := startLateScript(t, SHM, spawn)
		client.fileWait = brief
		_, err := client.File()
		require.ErrorIs(t, err, errGreetingDue)

		client.fileWait = patience
		filed := background(t, client.File)
		sayAndCloseWrite(t, s.tcp, string(s.encode())+"data")
		file, err := filed()
		got, err := io.ReadAll(closing(t, file, err))
		require.NoError(t, err)
		assert.Equal(t, "data", string(got))
	})
}
