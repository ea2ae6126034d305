package integration

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"

	"go.uber.org/goleak"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestMain(m *testing.M) {
	// fasthttp starts this clock once and never stops it.
	leakcheck.Main(m, goleak.IgnoreAnyFunction("github.com/valyala/fasthttp.updateServerDate.func1"))
}

// onEachTransport includes kernel TCP, which shows that a test asks for no more
// than TCP gives.
func onEachTransport(t *testing.T, body func(*testing.T, *testbed.Network)) {
	testbed.Run(t, testbed.Variant, body)
}

// expectAll reads to the end and compares.
func expectAll(r io.Reader, want []byte) error {
	got, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	return same(want, got)
}

var errWrongBytes = errors.New("wrong bytes")

func same(want, got []byte) error {
	if !bytes.Equal(want, got) {
		return fmt.Errorf("%w: got %d, want %d", errWrongBytes, len(got), len(want))
	}
	return nil
}
