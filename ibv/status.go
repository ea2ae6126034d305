package ibv

import (
	"fmt"
	"syscall"
)

// Status is the outcome of a request. The values are libibverbs' own.
type Status uint8

// The completion statuses that a reliable connection can give.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalQPOperation     Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
	StatusRemoteAborted        Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

// meaning is the name of a status or event and the errno that a TCP program
// would have got in its place.
type meaning struct {
	name  string
	errno syscall.Errno
}

var statusMeanings = map[Status]meaning{
	StatusSuccess:              {"success", 0},
	StatusLocalLength:          {"local length error", syscall.ECONNABORTED},
	StatusLocalQPOperation:     {"local QP operation error", syscall.ECONNABORTED},
	StatusLocalProtection:      {"local protection error", syscall.ECONNABORTED},
	StatusFlushed:              {"work request flushed", syscall.ECONNRESET},
	StatusBadResponse:          {"bad response", syscall.ECONNRESET},
	StatusLocalAccess:          {"local access error", syscall.ECONNABORTED},
	StatusRemoteInvalidRequest: {"remote invalid request", syscall.ECONNRESET},
	StatusRemoteAccess:         {"remote access error", syscall.ECONNRESET},
	StatusRemoteOperation:      {"remote operation error", syscall.ECONNRESET},
	StatusRetryExceeded:        {"transport retries exceeded", syscall.ETIMEDOUT},
	StatusRNRRetryExceeded:     {"receiver-not-ready retries exceeded", syscall.ECONNRESET},
	StatusRemoteAborted:        {"remote aborted", syscall.ECONNRESET},
	StatusFatal:                {"fatal device error", syscall.ECONNABORTED},
	StatusResponseTimeout:      {"response timeout", syscall.ETIMEDOUT},
	StatusGeneral:              {"general error", syscall.ECONNABORTED},
}

func meaningOf[Code ~uint8](code Code, known map[Code]meaning, kind string) meaning {
	if m, ok := known[code]; ok {
		return m
	}
	return meaning{fmt.Sprintf("%s %d", kind, uint8(code)), syscall.ECONNABORTED}
}

func (s Status) meaning() meaning { return meaningOf(s, statusMeanings, "status") }

func (s Status) String() string { return s.meaning().name }

// Err returns nil for a success, and otherwise a *StatusError.
func (c *Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return &StatusError{Status: c.Status, VendorErr: c.VendorErr}
}

// A StatusError is a failed completion. It matches the errno that TCP gives for
// the like fault, but is never a timeout in the sense of net.Error: the
// connection is dead.
type StatusError struct {
	Status    Status
	VendorErr uint32
}

func (e *StatusError) Error() string {
	if e.VendorErr != 0 {
		return fmt.Sprintf("%v (%v, vendor error %#x)", e.Unwrap(), e.Status, e.VendorErr)
	}
	return fmt.Sprintf("%v (%v)", e.Unwrap(), e.Status)
}

func (e *StatusError) Unwrap() error { return e.Status.meaning().errno }
