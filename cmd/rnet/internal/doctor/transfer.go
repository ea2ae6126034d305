package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const (
	transferSize    = 256 << 10
	transferTimeout = 30 * time.Second
)

// messageSizes reach each kind of send: inline on every device, inline on some,
// one packet, several packets, and a chain of full segments.
var messageSizes = []int{1, 40, 200, 1000, 5000, transferSize}

// A lossError says that a message did not arrive, though shorter ones had.
type lossError struct {
	size int
	err  error
}

func (e *lossError) Error() string {
	return fmt.Sprintf("a message of %d bytes did not arrive, though shorter ones had: %v", e.size, e.err)
}

func (e *lossError) Unwrap() error { return e.err }

var errChanged = errors.New("arrived changed")

// transfer sends checked messages to a listener of its own, and back.
func (h host) transfer(ctx context.Context, network string, ip netip.Addr, opts endpoint.Options) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	at := endpoint.Address{Network: network, HostPort: netip.AddrPortFrom(ip, 0).String()}
	ln, err := opts.Listen(ctx, at)
	if err != nil {
		return err
	}
	defer ln.Close()
	defer context.AfterFunc(ctx, func() { _ = ln.Close() })()
	client, err := opts.Dial(ctx, at.WithPort(endpoint.AddrPort(ln.Addr()).Port()))
	if err != nil {
		return err
	}
	defer endpoint.Reset(client)
	accepted, err := ln.Accept()
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	server := accepted.(rnet.Conn)
	defer endpoint.Reset(server)
	defer context.AfterFunc(ctx, func() { endpoint.Reset(client); endpoint.Reset(server) })()

	// Each way is checked apart, since an echo might undo the damage.
	var pattern perf.Pattern
	for i, size := range messageSizes {
		err := h.deliver(client, server, pattern.Next(size))
		if err == nil {
			err = h.deliver(server, client, pattern.Next(size))
		}
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return ctx.Err()
		case i > 0 && errors.Is(err, os.ErrDeadlineExceeded), i > 0 && errors.Is(err, syscall.ETIMEDOUT):
			return &lossError{size, err}
		default:
			return err
		}
	}
	return nil
}

// deliver sends one message and checks it.
func (h host) deliver(from, to rnet.Conn, message []byte) error {
	deadline := time.Now().Add(h.messageTimeout)
	_, _ = from.SetDeadline(deadline), to.SetDeadline(deadline)
	written := make(chan error, 1)
	go func() { _, err := from.Write(message); written <- err }()
	got := make([]byte, len(message))
	_, readErr := io.ReadFull(to, got)
	writeErr := <-written
	if readErr != nil && writeErr == nil {
		// A send may fail after its Write has returned, and only the sender learns why.
		_, writeErr = from.Read(got)
	}
	switch {
	case errors.Is(readErr, syscall.EPROTO):
		return fmt.Errorf("a message of %d bytes %w: %w", len(message), errChanged, readErr)
	case readErr == nil && !bytes.Equal(got, message):
		return fmt.Errorf("a message of %d bytes %w", len(message), errChanged)
	}
	return cmp.Or(writeErr, readErr)
}

// checkTransfer records the outcome, but returns a want of memory for checkMemlock.
func (e examination) checkTransfer(ctx context.Context, d Device, p Port) (shortage error) {
	err := e.transfer(ctx, "rdma", p.address(), endpoint.Options{Device: d.Name, Port: p.Number})
	if lacksLockedMemory(err) {
		return err
	}
	fix := fmt.Sprintf("rping -s -a %[1]v -C 1 & sleep 1; rping -c -a %[1]v -C 1  # if this works, report a bug with rnet selftest", p.address())
	e.recordTransfer("rdma", " through "+portName(d, p), err, append(d.recreateFix(), fix)...)
	return nil
}

func (e examination) checkLoopback(ctx context.Context) {
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	const bringUp = "sudo ip link set lo up"
	if runtime.GOOS == "linux" {
		e.recordTransfer("shm", "", e.transfer(ctx, "shm", loopback, endpoint.Options{}),
			bringUp+"  # a sandbox must also allow memfd_create and Unix sockets")
	}
	e.recordTransfer("tcp", "", e.transfer(ctx, "tcp", loopback, endpoint.Options{Transports: []rnet.Transport{rnet.TCP}}), bringUp)
}

func (e examination) recordTransfer(transport, path string, err error, fix ...string) {
	if err == nil {
		e.pass(transport, units.ExactBytes(transferSize)+" there and back"+path)
		if !e.Works(transport) {
			e.Working = append(e.Working, transport)
		}
		return
	}
	detail := fmt.Sprintf("no transfer%s: %v", path, err)
	if bad, ok := errors.AsType[*settings.Error](err); ok {
		e.problem(transport, Fail, Environment, detail, "unset "+bad.Variable)
		return
	}
	code := TransferFailed
	if transport == "rdma" && errors.Is(err, errChanged) {
		code, fix = Corrupts, []string{driverFix}
	} else if transport == "rdma" && errors.As(err, new(*lossError)) {
		code, fix = LosesLarge, append([]string{mtuFix}, fix...)
	}
	e.problem(transport, Fail, code, detail, fixOr(err, fix...)...)
}
