// Command receive verifies what send writes, and that a clean EOF follows it.
//
//	receive ADDRESS BYTES [PAUSE]
//
// It prints its address, takes one connection, and prints how many of the bytes came
// by the kernel's TCP. With PAUSE, such as 2s, it stops for that long before the last
// 64 KiB, so that the sender ends while bytes are unread.
package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"
	"unsafe"
)

func main() {
	want, err := strconv.Atoi(os.Args[2])
	check(err)
	var pause time.Duration
	if len(os.Args) > 3 {
		pause, err = time.ParseDuration(os.Args[3])
		check(err)
	}
	ln, err := net.Listen("tcp", os.Args[1])
	check(err)
	fmt.Println(ln.Addr())
	conn, err := ln.(*net.TCPListener).AcceptTCP()
	check(err)
	_, err = conn.Write([]byte{1})
	check(err)

	got := 0
	for buf := make([]byte, 32<<10); err == nil; {
		if want-got <= 64<<10 {
			time.Sleep(pause)
			pause = 0
		}
		var n int
		n, err = conn.Read(buf)
		for _, b := range buf[:n] {
			if b != byte(got%251) {
				log.Fatalf("byte %d is wrong", got)
			}
			got++
		}
	}
	if err != io.EOF || got != want {
		log.Fatalf("after %d of %d bytes: %v", got, want, err)
	}
	fmt.Printf("received %d bytes and EOF, %d by kernel TCP\n", got, receivedByKernel(conn))
}

// receivedByKernel reads tcpi_bytes_received.
func receivedByKernel(conn *net.TCPConn) uint64 {
	var info [136]byte
	raw, err := conn.SyscallConn()
	check(err)
	check(raw.Control(func(fd uintptr) {
		size := uint32(len(info))
		_, _, errno := syscall.Syscall6(syscall.SYS_GETSOCKOPT, fd, syscall.IPPROTO_TCP, syscall.TCP_INFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			check(errno)
		}
	}))
	return binary.NativeEndian.Uint64(info[128:])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
