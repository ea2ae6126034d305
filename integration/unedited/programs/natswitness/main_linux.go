// Natswitness keeps numbered messages flowing through the NATS server at its argument,
// from one connection to another. It fails if one is lost, repeated, damaged or out of
// order, or if a connection drops. Each line of input is a command in JSON, and gets
// the counts of the present connections as its answer:
//
//	"connect"   replaces the connections
//	"count"     does nothing more
package main

import (
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/integration/unedited/programs/internal/load"
)

// window is how many messages are on their way at any time.
const size, window = 16 << 10, 8

func main() {
	commands, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var current *flow
	for {
		var command string
		err := commands.Decode(&command)
		if current != nil && (err != nil || command == "connect") {
			current.finish()
		}
		if errors.Is(err, io.EOF) {
			return
		}
		must(err)
		if command == "connect" {
			current = start(os.Args[1])
		}
		must(answers.Encode(current.count()))
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

type flow struct {
	sockets  []*net.TCPConn
	received atomic.Uint64
	stopping atomic.Bool
	done     chan struct{}
}

// Dial is how package nats dials.
func (f *flow) Dial(network, address string) (net.Conn, error) {
	conn, err := net.DialTimeout(network, address, load.Patience)
	if err == nil {
		f.sockets = append(f.sockets, conn.(*net.TCPConn))
	}
	return conn, err
}

func start(address string) *flow {
	f := &flow{done: make(chan struct{})}
	connect := func() *nats.Conn {
		conn, err := nats.Connect(address, nats.SetCustomDialer(f), nats.NoReconnect(), nats.Timeout(load.Patience),
			nats.DisconnectErrHandler(func(_ *nats.Conn, err error) { must(err) }),
			nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { must(err) }))
		must(err)
		return conn
	}
	sender, receiver := connect(), connect()
	data, err := receiver.SubscribeSync("data")
	must(err)
	must(receiver.FlushTimeout(load.Patience))
	go func() {
		defer close(f.done)
		defer sender.Close()
		defer receiver.Close()
		f.run(sender, data)
	}()
	return f
}

// run ends with one message more, which a repeat of an earlier one would come before.
func (f *flow) run(sender *nats.Conn, data *nats.Subscription) {
	var sent uint64
	send := func() {
		must(sender.Publish("data", load.Message(sent, size)))
		sent++
	}
	receive := func() {
		m, err := data.NextMsg(load.Patience)
		must(err)
		must(load.Check(m.Data, f.received.Add(1)-1, size))
	}
	for range window {
		send()
	}
	for !f.stopping.Load() {
		receive()
		send()
	}
	for f.received.Load() < sent {
		receive()
	}
	send()
	receive()
}

func (f *flow) finish() {
	f.stopping.Store(true)
	<-f.done
}

type counts struct {
	Messages uint64
	// Payload counts each message twice, since it crosses to the server and back.
	Payload uint64
	// TCP is what the kernel has sent and received on the two sockets.
	TCP uint64
}

func (f *flow) count() counts {
	c := counts{Messages: f.received.Load()}
	c.Payload = 2 * size * c.Messages
	for _, socket := range f.sockets {
		raw, err := socket.SyscallConn()
		must(err)
		must(raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			must(err)
			c.TCP += info.Bytes_acked + info.Bytes_received
		}))
	}
	return c
}
