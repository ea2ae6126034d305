package ibv_test

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func TestStatuses(t *testing.T) {
	assert.NoError(t, (&ibv.Completion{}).Err())
	assert.Equal(t, "success", ibv.StatusSuccess.String())
	// The numbers are those of enum ibv_wc_status.
	for status, want := range map[ibv.Status]struct {
		name  string
		errno syscall.Errno
	}{
		1:   {"local length error", syscall.ECONNABORTED},
		2:   {"local QP operation error", syscall.ECONNABORTED},
		4:   {"local protection error", syscall.ECONNABORTED},
		5:   {"work request flushed", syscall.ECONNRESET},
		7:   {"bad response", syscall.ECONNRESET},
		8:   {"local access error", syscall.ECONNABORTED},
		9:   {"remote invalid request", syscall.ECONNRESET},
		10:  {"remote access error", syscall.ECONNRESET},
		11:  {"remote operation error", syscall.ECONNRESET},
		12:  {"transport retries exceeded", syscall.ETIMEDOUT},
		13:  {"receiver-not-ready retries exceeded", syscall.ECONNRESET},
		16:  {"remote aborted", syscall.ECONNRESET},
		19:  {"fatal device error", syscall.ECONNABORTED},
		20:  {"response timeout", syscall.ETIMEDOUT},
		21:  {"general error", syscall.ECONNABORTED},
		200: {"status 200", syscall.ECONNABORTED},
	} {
		err := (&ibv.Completion{Status: status}).Err()
		assert.ErrorIs(t, err, want.errno)
		assert.EqualError(t, err, want.errno.Error()+" ("+want.name+")")
		assert.False(t, (&net.OpError{Err: err}).Timeout(), want.name)
	}
	assert.ErrorContains(t, (&ibv.Completion{Status: ibv.StatusFlushed, VendorErr: 0xf9}).Err(), "(work request flushed, vendor error 0xf9)")
}

func TestEvents(t *testing.T) {
	for event, want := range map[ibv.EventType]struct {
		name  string
		errno syscall.Errno
	}{
		ibv.EventEstablished:   {"established", syscall.ECONNABORTED},
		ibv.EventDisconnected:  {"disconnected", syscall.ECONNRESET},
		ibv.EventRejected:      {"rejected", syscall.ECONNRESET},
		ibv.EventUnreachable:   {"peer unreachable", syscall.EHOSTUNREACH},
		ibv.EventConnectError:  {"connection set-up failed", syscall.ECONNRESET},
		ibv.EventAddrChange:    {"address moved to another device", syscall.ENETRESET},
		ibv.EventQPError:       {"queue pair error", syscall.ECONNRESET},
		ibv.EventCQError:       {"completion queue error", syscall.ECONNABORTED},
		ibv.EventSRQError:      {"shared receive queue error", syscall.ECONNABORTED},
		ibv.EventSRQLimit:      {"shared receive queue low", syscall.ENOBUFS},
		ibv.EventPortUp:        {"port up", syscall.ECONNABORTED},
		ibv.EventPortDown:      {"port down", syscall.ENETDOWN},
		ibv.EventDeviceFatal:   {"device failed", syscall.ENETDOWN},
		ibv.EventDeviceRemoved: {"device removed", syscall.ENETDOWN},
		200:                    {"event 200", syscall.ECONNABORTED},
	} {
		err := &ibv.EventError{Event: ibv.Event{Type: event}}
		assert.ErrorIs(t, err, want.errno)
		assert.EqualError(t, err, want.errno.Error()+" ("+want.name+")")
	}
	assert.ErrorContains(t, &ibv.EventError{Event: ibv.Event{Type: ibv.EventRejected, Status: 28}}, "(rejected, status 28)")

	caused := &ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected, Cause: io.EOF}}
	assert.ErrorContains(t, caused, "(disconnected: EOF)")
	assert.True(t, errors.Is(caused, io.EOF) && errors.Is(caused, syscall.ECONNRESET))
}

func TestRejectError(t *testing.T) {
	err := &ibv.RejectError{PrivateData: []byte("the peer's text")}
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.EqualError(t, err, syscall.ECONNREFUSED.Error())
}
