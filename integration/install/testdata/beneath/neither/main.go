// Command neither imports only the standard library.
package main

import (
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
}
