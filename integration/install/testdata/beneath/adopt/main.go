// Command adopt gives package rnet a listener of package net.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"github.com/rsock-go/rnet"
)

func main() {
	first, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	ln, err := rnet.Adopt(first)
	check(err)
	client, err := net.Dial("tcp", ln.Addr().String())
	check(err)
	server, err := ln.Accept()
	check(err)
	// The path may join after the dial.
	received := make(chan []byte)
	go func() {
		got, err := io.ReadAll(client)
		check(err)
		received <- got
	}()
	for end := time.Now().Add(30 * time.Second); rnet.TransportOf(server) == rnet.TCP && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
	fmt.Println("adopted:", rnet.TransportOf(server))
	_, err = io.WriteString(server, "hello")
	check(err)
	check(server.Close())
	got := <-received
	check(ln.Close())
	_, err = net.Dial("tcp", ln.Addr().String())
	fmt.Printf("got %s, and then refused: %v\n", got, err != nil)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
