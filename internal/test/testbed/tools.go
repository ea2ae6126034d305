package testbed

import (
	"crypto/tls"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Stream returns the endless pseudo-random bytes of a seed.
func Stream(seed uint64) io.Reader {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	return rand.NewChaCha8(key)
}

// Bytes returns the start of a seed's Stream.
func Bytes(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = Stream(seed).Read(data)
	return data
}

// Go runs a call in the background and yields its error.
func Go(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

// Await receives from a channel, and fails the test if nothing comes.
func Await[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(Patience):
		require.FailNow(t, "still blocked", "after %v", Patience)
		panic("unreachable")
	}
}

// All runs count calls at once and requires that each succeeds.
func All(t testing.TB, count int, call func(i int) error) {
	t.Helper()
	errs := make([]error, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() { errs[i] = call(i) })
	}
	running.Wait()
	for i, err := range errs {
		require.NoError(t, err, "call %d of %d", i, count)
	}
}

// TLS returns a server's settings and those of a client that trusts it.
func TLS() (server, client *tls.Config) {
	// The standard library hands out its test certificate only through a server.
	source := httptest.NewTLSServer(http.NotFoundHandler())
	defer source.Close()
	roots := source.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	return &tls.Config{Certificates: source.TLS.Certificates}, &tls.Config{RootCAs: roots, ServerName: "example.com"}
}
