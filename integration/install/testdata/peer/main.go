// Command peer is either end of an exchange, and builds with every version of rnet.
//
//	peer listen NETWORK
//	peer dial NETWORK ADDRESS
//
// A listener prints its address. Both print a line of JSON for each connection.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/rsock-go/rnet"
)

type outcome struct{ Type, Transport, Reason, Why, Received, Error string }

func main() {
	if os.Args[1] == "listen" {
		listen(os.Args[2])
	}
	// The second dial goes by what the first has learnt.
	for range 2 {
		dialer := rnet.Dialer{NegotiationTimeout: time.Hour}
		conn, err := dialer.Dial(os.Args[2], os.Args[3])
		report(conn, err, "from the dialer")
	}
}

func listen(network string) {
	ln, err := rnet.Listen(network, "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q\n", ln.Addr())
	for {
		conn, err := ln.Accept()
		report(conn, err, "from the listener")
	}
}

func report(conn net.Conn, err error, message string) {
	var o outcome
	if err == nil {
		o, err = exchange(conn, message)
	}
	if err != nil {
		o.Error = err.Error()
	}
	if err := json.NewEncoder(os.Stdout).Encode(o); err != nil {
		log.Fatal(err)
	}
}

func exchange(conn net.Conn, message string) (outcome, error) {
	o := outcome{Type: fmt.Sprintf("%T", conn), Transport: rnet.TransportOf(conn).String()}
	if why := rnet.FallbackReason(conn); why != nil {
		o.Why = why.Error()
	}
	for reason, n := range rnet.ReadStats().Fallbacks { // the release has no FallbackError
		if n > 0 {
			o.Reason += reason
		}
	}
	_, writeErr := io.WriteString(conn, message)
	endErr := conn.(rnet.Conn).CloseWrite()
	received, readErr := io.ReadAll(conn)
	o.Received = string(received)
	return o, errors.Join(writeErr, endErr, readErr, conn.Close())
}
