//go:build !linux

package trial

import "syscall"

func diesWithParent() *syscall.SysProcAttr { return nil }
