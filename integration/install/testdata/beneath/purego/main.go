// Command purego calls C, and is called back, after rnet has loaded its own libraries.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"unsafe"

	"github.com/ebitengine/purego"
)

func main() {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	_, err = net.Dial("tcp", ln.Addr().String())
	check(err)

	libc, err := purego.Dlopen("libc.so.6", purego.RTLD_NOW)
	check(err)
	var getenv func(string) string
	var qsort func(base unsafe.Pointer, count, size, compare uintptr)
	purego.RegisterLibFunc(&getenv, libc, "getenv")
	purego.RegisterLibFunc(&qsort, libc, "qsort")
	check(os.Setenv("WORD", "sorted"))
	numbers := []int64{3, 1, 2}
	qsort(unsafe.Pointer(&numbers[0]), 3, 8, purego.NewCallback(func(a, b *int64) int64 { return *a - *b }))
	fmt.Println(getenv("WORD"), numbers)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
