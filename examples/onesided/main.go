// Command onesided keeps a counter and buffers in a server's memory, which
// clients use with atomics, WRITE and READ while the server's program sleeps.
//
// With no arguments it runs both ends on this host's RDMA adapter. To run them
// apart:
//
//	onesided -listen 0.0.0.0:7471
//	onesided -connect 192.0.2.1:7471
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
)

const (
	maxClients    = 16
	clientTimeout = time.Minute
	additions     = 100
)

func main() {
	var listen, connect netip.AddrPort
	flag.TextVar(&listen, "listen", listen, "run only the server, on this `ip:port`")
	flag.TextVar(&connect, "connect", connect, "run only the client, against this `ip:port`")
	flag.Parse()
	if flag.NArg() > 0 || listen.IsValid() && connect.IsValid() {
		fmt.Fprintln(os.Stderr, "onesided: takes no arguments, and at most one of -listen and -connect")
		flag.Usage()
		os.Exit(2)
	}
	if err := run(listen, connect); err != nil {
		fmt.Fprintln(os.Stderr, "onesided:", err)
		os.Exit(1)
	}
}

func run(listen, connect netip.AddrPort) error {
	provider, err := rdmacore.New()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	switch {
	case connect.IsValid():
		return runClient(ctx, provider, connect, os.Stdout)
	case !listen.IsValid():
		return runBoth(ctx, provider, os.Stdout)
	}
	ln, err := provider.Listen(listen, ibv.ListenOptions{})
	if err != nil {
		return err
	}
	fmt.Println("listening on", ln.Addr())
	return serve(ctx, ln, maxClients, os.Stderr)
}

// runBoth uses the loopback address, which a provider takes to an adapter.
func runBoth(ctx context.Context, provider ibv.Provider, out io.Writer) error {
	ln, err := provider.Listen(netip.MustParseAddrPort("127.0.0.1:0"), ibv.ListenOptions{})
	if err != nil {
		return err
	}
	addr := ln.Addr()
	ctx, stop := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() { served <- serve(ctx, ln, maxClients, os.Stderr) }()
	err = runClient(ctx, provider, addr, out)
	stop()
	return errors.Join(err, <-served)
}

// runClient is all that a client does. Others may be using the counter too.
func runClient(ctx context.Context, provider ibv.Provider, server netip.AddrPort, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, clientTimeout)
	defer cancel()
	c, err := dial(ctx, provider, server)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.close()) }()

	var count uint64
	for range additions {
		if count, err = c.fetchAdd(ctx, 1); err != nil {
			return err
		}
	}
	count++
	fmt.Fprintf(out, "fetch-and-add:    %d times, and the counter is %d\n", additions, count)

	for {
		found, err := c.compareSwap(ctx, count, 2*count)
		if err != nil {
			return err
		}
		if found == count {
			break
		}
		count = found
	}
	fmt.Fprintf(out, "compare-and-swap: doubled it from %d to %d\n", count, 2*count)

	message := []byte("the server's program never saw this")
	if err := c.write(ctx, message); err != nil {
		return err
	}
	back, err := c.read(ctx, len(message))
	if err != nil {
		return err
	}
	if !bytes.Equal(message, back) {
		return fmt.Errorf("wrote %q and read %q", message, back)
	}
	fmt.Fprintf(out, "WRITE, then READ: %q\n", back)
	return nil
}
