// Command library uses package rnet, of any version, beside package net.
package main

import (
	"fmt"
	"io"
	"log"
	"net"

	"github.com/rsock-go/rnet"
)

func main() {
	onlyTCP := &rnet.Dialer{Transports: []rnet.Transport{rnet.TCP}}
	fmt.Println("library:", exchange(rnet.Listen, rnet.Dial))
	fmt.Println("only TCP:", exchange(net.Listen, onlyTCP.Dial))
	fmt.Println("to net:", exchange(net.Listen, rnet.Dial))
	exchange(rnet.Listen, net.Dial)
	exchange(net.Listen, net.Dial)
}

// exchange returns the client's transport, as the library sees it.
func exchange(listen func(string, string) (net.Listener, error), dial func(string, string) (net.Conn, error)) rnet.Transport {
	ln, err := listen("tcp", "127.0.0.1:0")
	check(err)
	go func() {
		server, err := ln.Accept()
		check(err)
		_, err = io.CopyN(server, server, 5)
		check(err)
	}()
	client, err := dial("tcp", ln.Addr().String())
	check(err)
	_, err = io.WriteString(client, "hello")
	check(err)
	echo := make([]byte, 5)
	if _, err = io.ReadFull(client, echo); string(echo) != "hello" {
		log.Fatalf("%q: %v", echo, err)
	}
	return rnet.TransportOf(client)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
