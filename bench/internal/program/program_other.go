//go:build !linux

package program

import (
	"errors"
	"syscall"
	"time"
)

func diesWithParent() *syscall.SysProcAttr { return nil }

// CPU needs Linux.
func (*Program) CPU() (time.Duration, error) { return 0, errors.ErrUnsupported }
