// Command pingpong bounces messages over many queue pairs that share one
// receive queue, and times them. The other end may be this program,
// ibv_srq_pingpong or, with -q 1, ibv_rc_pingpong. Give both the same -s, -m,
// -q and -n.
//
//	pingpong -g 1          the server; RoCE needs a GID index
//	pingpong -g 1 server   the client
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
)

func main() {
	opts, err := parseOptions(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		os.Exit(2)
	}
	provider, err := rdmacore.New()
	if err == nil {
		err = run(context.Background(), provider, opts, opts.connectTCP, os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "pingpong:", err)
		os.Exit(1)
	}
}

// connectTCP makes the TCP connection on which the two ends exchange addresses.
func (o options) connectTCP() (net.Conn, error) {
	address := net.JoinHostPort(o.server, strconv.Itoa(o.tcpPort))
	if o.isClient() {
		return net.DialTimeout("tcp", address, exchangeTimeout)
	}
	ln, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	defer ln.Close()
	return ln.Accept()
}

func run(ctx context.Context, provider ibv.DeviceOpener, opts options, connectTCP func() (net.Conn, error), out io.Writer) (err error) {
	p := &player{options: opts}
	defer func() { err = errors.Join(err, p.close()) }()
	if err := p.open(provider); err != nil {
		return err
	}
	printAddresses(out, "local address: ", p.local)

	conn, err := connectTCP()
	if err != nil {
		return err
	}
	x := newExchange(conn, p.local, p.connect)
	if opts.isClient() {
		err = x.asClient(opts.dialect)
	} else {
		err = x.asServer()
	}
	_ = conn.Close()
	if err != nil {
		return fmt.Errorf("exchange addresses with %v: %w", conn.RemoteAddr(), err)
	}
	printAddresses(out, "remote address:", x.remote)

	start := time.Now()
	if err := p.play(ctx); err != nil {
		return err
	}
	seconds := max(time.Since(start), 1).Seconds()
	bytes := 2 * int64(opts.size) * int64(opts.iterations)
	fmt.Fprintf(out, "%d bytes in %.2f seconds = %.2f Mbit/sec\n", bytes, seconds, float64(bytes)*8/1e6/seconds)
	fmt.Fprintf(out, "%d iters in %.2f seconds = %.2f usec/iter\n", opts.iterations, seconds, seconds*1e6/float64(opts.iterations))
	fmt.Fprintf(out, "%d SRQ limit events\n", p.limitEvents)
	return nil
}

// printAddresses writes once, because the peer's clock may be running.
func printAddresses(out io.Writer, label string, addresses []address) {
	var text []byte
	for _, a := range addresses {
		text = fmt.Appendf(text, "  %s LID 0x%04x, QPN 0x%06x, PSN 0x%06x, GID %v\n", label, a.lid, a.qp, a.psn, a.gid)
	}
	_, _ = out.Write(text)
}
