// Command withcgo calls C, and dials.
package main

// static int answer(void) { return 42; }
import "C"

import (
	"fmt"
	"log"
	"net"
)

func main() {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err == nil {
		_, err = net.Dial("tcp", ln.Addr().String())
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(C.answer())
}
