package trial

import "syscall"

// diesWithParent is for outside tools, which do not watch their input.
func diesWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
