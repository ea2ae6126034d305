// Command send writes a pattern and ends at once, without a Close.
//
//	send ADDRESS BYTES [return|exit|fail|close]
//
// It waits for one byte first, so that the receiver is reading and the path is in use.
// "exit" and "fail" call os.Exit with 0 and 3. "close" closes, and then returns.
package main

import (
	"log"
	"net"
	"os"
	"runtime"
	"strconv"
)

func main() {
	left, err := strconv.Atoi(os.Args[2])
	check(err)
	conn, err := net.Dial("tcp", os.Args[1])
	check(err)
	_, err = conn.Read(make([]byte, 1))
	check(err)
	pattern := make([]byte, 251<<10)
	for i := range pattern {
		pattern[i] = byte(i % 251)
	}
	for left > 0 {
		n, err := conn.(*net.TCPConn).Write(pattern[:min(left, len(pattern))])
		check(err)
		left -= n
	}
	switch os.Args[len(os.Args)-1] {
	case "exit":
		os.Exit(0)
	case "fail":
		os.Exit(3)
	case "close":
		check(conn.Close())
	}
	runtime.KeepAlive(conn)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
