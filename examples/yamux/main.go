// Command yamux carries several streams over one rnet connection.
package main

import (
	"fmt"
	"io"
	"log"
	"net"

	"github.com/hashicorp/yamux"

	"github.com/rsock-go/rnet"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ln, err := rnet.Listen("tcp", "127.0.0.1:0") // was net.Listen
	if err != nil {
		return err
	}
	defer ln.Close()
	go serve(ln)

	conn, err := rnet.Dial("tcp", ln.Addr().String()) // was net.Dial
	if err != nil {
		return err
	}
	defer conn.Close()
	log.Println("connected over", rnet.TransportOf(conn))
	session, err := yamux.Client(conn, nil)
	if err != nil {
		return err
	}
	defer session.Close()

	for i := range 3 {
		stream, err := session.Open()
		if err != nil {
			return err
		}
		fmt.Fprintf(stream, "stream %d", i)
		_ = stream.Close() // ends only the writing side
		echo, err := io.ReadAll(stream)
		if err != nil {
			return err
		}
		fmt.Printf("echoed %q\n", echo)
	}
	return nil
}

// serve echoes every stream of one session.
func serve(ln net.Listener) {
	conn, err := ln.Accept()
	if err != nil {
		return
	}
	defer conn.Close()
	session, err := yamux.Server(conn, nil)
	if err != nil {
		return
	}
	echoStreams(session)
}

func echoStreams(session *yamux.Session) {
	for {
		stream, err := session.Accept()
		if err != nil {
			return
		}
		go func() {
			defer stream.Close()
			_, _ = io.Copy(stream, stream)
		}()
	}
}
