// Lastwords listens at HOST and prints its address as JSON. It echoes one connection
// until a zero byte comes, writes SIZE bytes, and ends without Close.
//
//	lastwords return|exit HOST SIZE
package main

import (
	"encoding/json"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
)

// conn is a global so that the collector does not close it.
var conn net.Conn

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	size, err := strconv.Atoi(os.Args[3])
	must(err)
	words := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(words)

	ln, err := net.Listen("tcp", net.JoinHostPort(os.Args[2], "0"))
	must(err)
	must(json.NewEncoder(os.Stdout).Encode(ln.Addr().String()))
	conn, err = ln.Accept()
	must(err)
	for ping := make([]byte, 1); ; {
		_, err := conn.Read(ping)
		must(err)
		if ping[0] == 0 {
			break
		}
		_, err = conn.Write(ping)
		must(err)
	}
	for chunk := range slices.Chunk(words, 64<<10) {
		_, err := conn.Write(chunk)
		must(err)
	}
	if os.Args[1] == "exit" {
		os.Exit(0)
	}
}
