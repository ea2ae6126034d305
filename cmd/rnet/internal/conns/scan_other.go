//go:build !linux

package conns

import (
	"context"
	"errors"
)

var errNeedsLinux = errors.New("this needs Linux: elsewhere every connection is kernel TCP, which netstat lists")

// Check says why the scanner cannot work.
func (*Scanner) Check() (absent []string, err error) { return nil, errNeedsLinux }

// Scan fails as Check does.
func (*Scanner) Scan(context.Context) (*Report, error) { return nil, errNeedsLinux }
