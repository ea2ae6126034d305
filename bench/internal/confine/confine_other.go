//go:build !linux

package confine

import "errors"

var errNeedsLinux = unavailable(errors.ErrUnsupported)

// Cores needs Linux.
func Cores(int) ([]int, error) { return nil, errNeedsLinux }

// Restart needs Linux.
func (Limit) Restart() error { return errNeedsLinux }

// Move needs Linux.
func Move(int, []int) error { return errNeedsLinux }

// RemoveQuota needs Linux.
func RemoveQuota(string) error { return errNeedsLinux }

// NewQuota needs Linux.
func NewQuota() (string, error) { return "", errNeedsLinux }
