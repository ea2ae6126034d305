package failure_test

import (
	"fmt"
	"os"
	"reflect"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

func event(e ibv.EventType) error { return &ibv.EventError{Event: ibv.Event{Type: e}} }

var (
	flush      error = &ibv.StatusError{Status: ibv.StatusFlushed}
	retries    error = &ibv.StatusError{Status: ibv.StatusRetryExceeded}
	protocol   error = &failure.ProtocolError{Err: os.ErrInvalid}
	qpError          = event(ibv.EventQPError)
	disconnect       = event(ibv.EventDisconnected)
	fatal            = event(ibv.EventDeviceFatal)

	reporting = ibv.DeviceAttr{}
	flushing  = ibv.DeviceAttr{DisconnectFlushes: true, HidesFailures: true}
)

func causeOf(attr ibv.DeviceAttr, symptoms ...error) *failure.Cause {
	c := failure.NewCause(&attr)
	for _, symptom := range symptoms {
		c.Add(symptom, false)
	}
	return &c
}

func TestSymptomsDecideTheErrorOfEachCall(t *testing.T) {
	// An outcome is what Read and Write return, and what Close's error matches.
	type outcome struct{ io, close error }
	const reset, aborted, timedOut = syscall.ECONNRESET, syscall.ECONNABORTED, syscall.ETIMEDOUT
	for name, c := range map[string]struct {
		attr           ibv.DeviceAttr
		a, b           error
		aFirst, bFirst outcome
	}{
		"a request explains a flush":          {reporting, flush, retries, outcome{retries, timedOut}, outcome{retries, timedOut}},
		"a fault explains a QP error":         {reporting, qpError, fatal, outcome{fatal, fatal}, outcome{fatal, fatal}},
		"the first of two faults stays":       {reporting, retries, fatal, outcome{retries, timedOut}, outcome{fatal, fatal}},
		"the first of two vague ones stays":   {reporting, flush, qpError, outcome{flush, aborted}, outcome{qpError, aborted}},
		"leaving hides no fault":              {reporting, retries, disconnect, outcome{retries, timedOut}, outcome{reset, nil}},
		"leaving explains no flush":           {reporting, flush, disconnect, outcome{flush, aborted}, outcome{reset, nil}},
		"unless it flushes":                   {flushing, flush, disconnect, outcome{reset, disconnect}, outcome{reset, disconnect}},
		"and even then explains no QP error":  {flushing, qpError, disconnect, outcome{qpError, qpError}, outcome{reset, disconnect}},
		"closing explains no earlier failure": {reporting, qpError, failure.ErrClosed, outcome{qpError, aborted}, outcome{failure.ErrClosed, nil}},
	} {
		check := func(t *testing.T, want outcome, cause *failure.Cause) {
			t.Helper()
			read, write := want.io, want.io
			if _, bare := want.io.(syscall.Errno); bare { //nolint:errorlint // only a bare one is TCP's own
				read, write = os.NewSyscallError("read", read), os.NewSyscallError("write", write)
			}
			assert.ErrorIs(t, cause.ForClose(false, false), want.close)
			assert.ErrorIs(t, cause.ForClose(true, false), timedOut)
			assert.False(t, cause.Reported())
			assert.Equal(t, read, cause.ForRead())
			assert.True(t, cause.Reported())
			assert.Equal(t, write, cause.ForWrite(false))
		}
		t.Run(name, func(t *testing.T) {
			check(t, c.aFirst, causeOf(c.attr, c.a, c.b))
			check(t, c.bFirst, causeOf(c.attr, c.b, c.a))
		})
	}
}

func TestPeersLastWordsSoftenAReset(t *testing.T) {
	assert.Equal(t, os.NewSyscallError("write", syscall.EPIPE), causeOf(flushing, disconnect).ForWrite(true))
	assert.NoError(t, causeOf(flushing, disconnect).ForClose(false, true))
	assert.False(t, causeOf(flushing, flush).WorthLogging(true))
	assert.True(t, causeOf(flushing, flush).WorthLogging(false))
	for _, fault := range []error{protocol, retries} {
		assert.Equal(t, fault, causeOf(flushing, fault).ForWrite(true))
		assert.True(t, causeOf(flushing, fault).WorthLogging(true))
	}
}

func TestLeavingExplainsAVagueSymptomDuringSetup(t *testing.T) {
	c := causeOf(reporting, qpError)
	c.Add(disconnect, true)
	assert.Equal(t, disconnect, c.Err())
}

func TestSettleAddsWhatTheDeviceKnowsAndIsFinal(t *testing.T) {
	for _, c := range []struct {
		symptom      error
		downPort     int
		device, want error
	}{
		{flush, 0, nil, flush}, {qpError, 0, fatal, fatal}, {retries, 2, fatal, fatal},
		{qpError, 2, nil, qpError}, {disconnect, 2, fatal, disconnect}, {protocol, 2, fatal, protocol},
		{retries, 2, nil, &ibv.EventError{Event: ibv.Event{Type: ibv.EventPortDown, Port: 2, Cause: retries}}},
	} {
		cause := causeOf(reporting, c.symptom)
		cause.Settle(c.downPort, c.device)
		cause.Add(os.ErrInvalid, false)
		assert.Equal(t, c.want, cause.Err(), "%v", c)
	}
}

func TestEachCapabilityChangesOnlyItsOwnBehaviour(t *testing.T) {
	behaviours := func(attr ibv.DeviceAttr) map[string]string {
		failed := &ibv.Completion{Status: ibv.StatusGeneral}
		seen := map[string]string{
			"removal":        failure.OfEvent(&attr, ibv.Event{Type: ibv.EventDeviceRemoved}).Error(),
			"fatal event":    failure.OfEvent(&attr, ibv.Event{Type: ibv.EventDeviceFatal}).Error(),
			"failed send":    failure.OfCompletion(&attr, failed, true).Error(),
			"failed receive": failure.OfCompletion(&attr, failed, false).Error(),
		}
		for name, symptom := range map[string]error{"flush": flush, "QP error": qpError, "disconnect": disconnect, "retries": retries} {
			c := causeOf(attr, symptom, disconnect)
			seen["I/O after "+name] = fmt.Sprint(c.ForRead(), c.ForWrite(false))
			seen["Close after "+name] = fmt.Sprint(c.ForClose(false, false))
		}
		return seen
	}
	want := map[string][]string{
		"SinglePeer":        {"removal"},
		"DisconnectStatus":  {"failed send"},
		"HidesFailures":     {"Close after disconnect"},
		"DisconnectFlushes": {"I/O after flush", "Close after flush", "Close after QP error"},
	}
	without := behaviours(ibv.DeviceAttr{})
	for field := range reflect.TypeFor[ibv.DeviceAttr]().Fields() {
		var attr ibv.DeviceAttr
		if field.Type.Kind() == reflect.Bool {
			reflect.ValueOf(&attr).Elem().FieldByName(field.Name).SetBool(true)
		} else if field.Name == "DisconnectStatus" {
			attr.DisconnectStatus = ibv.StatusGeneral
		}
		var changed []string
		for name, with := range behaviours(attr) {
			if with != without[name] {
				changed = append(changed, name)
			}
		}
		assert.ElementsMatch(t, want[field.Name], changed, field.Name)
	}
}

func TestProvidersErrorsAreExplained(t *testing.T) {
	refusal := failure.OfRefusal(&ibv.RejectError{PrivateData: wire.RefusedBacklog.Marshal(wire.Versions{})}, wire.Versions{})
	assert.ErrorIs(t, refusal, syscall.ECONNREFUSED)
	assert.ErrorIs(t, refusal, wire.RefusedBacklog)
	assert.ErrorContains(t, failure.OfSetup(syscall.ENOMEM), "RLIMIT_MEMLOCK")
	assert.ErrorContains(t, failure.OfSetup(syscall.EMFILE), "RLIMIT_NOFILE")
	limit := &ibv.LimitError{Err: syscall.ENOMEM}
	assert.Same(t, limit, failure.OfSetup(limit))

	tooLong := &ibv.Completion{Status: ibv.StatusLocalLength}
	assert.ErrorIs(t, failure.OfCompletion(&reporting, tooLong, false), syscall.EPROTO)
	assert.NotErrorIs(t, failure.OfCompletion(&reporting, tooLong, true), syscall.EPROTO)
	assert.ErrorIs(t, failure.OfPost(syscall.EIO), syscall.ECONNABORTED)
	assert.False(t, failure.Exact(failure.OfPost(flush)))
}
