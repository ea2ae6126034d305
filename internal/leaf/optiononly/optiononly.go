// Package optiononly recognises functions for RawConn.Control that only get or set
// a socket's options.
//
// Any other function may copy the descriptor, or keep its number to read and write,
// so rnet must prepare for that at a cost. gRPC calls Control on every listener and
// connection, and would always pay it. A function that is renamed pays it again, and
// is still served correctly.
package optiononly

import (
	"reflect"
	"runtime"
)

// Func reports whether f is known to do no more.
func Func(f func(fd uintptr)) bool {
	return Named(runtime.FuncForPC(reflect.ValueOf(f).Pointer()).Name())
}

// Named is [Func] by the function's name in the program's symbol table.
func Named(name string) bool {
	switch name {
	case "google.golang.org/grpc/internal/channelz.(*SocketOptionData).Getsockopt-fm",
		"google.golang.org/grpc/internal/syscall.SetTCPUserTimeout.func1",
		"github.com/rsock-go/rnet/rnetgrpc.userTimeoutOption.set-fm":
		return true
	}
	return false
}
