// Command soak runs HTTP, gRPC and short connections between two processes of
// this Linux host, checks every payload, and watches what both ends hold.
//
//	go run ./integration/soak -time 20m -net shm
//
// It exits 1 on the first error, or if the heap, resident memory, goroutines or
// descriptors of either end grew after the warm-up. Growth is judged from eight
// samples up: the first quarter is the warm-up, and the median of the last
// quarter may pass that of the second by no more than a small slack.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"
)

const (
	// patience is how long one operation or answer may take.
	patience = time.Minute
	maxRate  = 1_000_000
)

type options struct {
	network     string
	addr        netip.Addr
	time, every time.Duration
	rate        int
}

func main() {
	serveIfChild()
	o, err := parseOptions(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	exitOn(err, 2)
	exitOn(soak(o, os.Stdout), 1)
}

func exitOn(err error, status int) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(status)
	}
}

func parseOptions(args []string, usage io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("soak", flag.ContinueOnError)
	flags.SetOutput(usage)
	flags.StringVar(&o.network, "net", "shm", "`network`: shm, rdma, or tcp, which chooses a transport")
	flags.TextVar(&o.addr, "addr", netip.MustParseAddr("127.0.0.1"), "`IP` of this host on which to listen; rdma needs a device's")
	flags.DurationVar(&o.time, "time", 20*time.Minute, "length of the run")
	flags.DurationVar(&o.every, "every", time.Minute, "time between samples")
	flags.IntVar(&o.rate, "rate", 1500, "most operations per second, in all")
	switch err := flags.Parse(args); {
	case err != nil:
		return o, err
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case !slices.Contains([]string{"shm", "rdma", "tcp"}, o.network):
		return o, fmt.Errorf("-net %q: want shm, rdma or tcp", o.network)
	case !o.addr.IsValid() || o.addr.Unmap().IsUnspecified():
		return o, errors.New("-addr must name one address")
	case o.time <= 0 || o.every <= 0:
		return o, errors.New("-time and -every must be positive")
	case o.rate < 1 || o.rate > maxRate:
		return o, fmt.Errorf("-rate must be from 1 to %d", maxRate)
	}
	return o, nil
}

// soak makes this process the client.
func soak(o options, out io.Writer) (err error) {
	server, err := startServer(o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.stop()) }()
	client, err := newClient(o.network, server.addresses)
	if err != nil {
		return err
	}
	defer client.close()
	l := startLoad(client.jobs(), o.rate)
	defer func() { err = cmp.Or(err, l.stop()) }()

	var clientSamples, serverSamples []sample
	start := time.Now()
	for due := time.Duration(0); due < o.time; {
		due = min(due+o.every, o.time)
		select {
		case <-l.running.Done():
			return l.stop()
		case <-time.After(due - time.Since(start)):
		}
		l.pause.Lock()
		own, ownErr := takeSample()
		theirs, theirErr := server.sample()
		l.pause.Unlock()
		if err := errors.Join(ownErr, theirErr); err != nil {
			return err
		}
		clientSamples, serverSamples = append(clientSamples, own), append(serverSamples, theirs)
		elapsed := time.Since(start)
		fmt.Fprintf(out, "%v: %v, %.2f cores\n  client: %v\n  server: %v\n",
			elapsed.Round(time.Second), l, float64(own.CPU+theirs.CPU)/float64(elapsed), own, theirs)
	}
	if err := l.stop(); err != nil {
		return err
	}
	fmt.Fprintf(out, "done: %v; dialed %s\n", l, client.dialed())
	if len(clientSamples) < minSamples {
		fmt.Fprintf(out, "growth not judged: that takes %d samples\n", minSamples)
		return nil
	}
	if err := errors.Join(checkFlat("client", clientSamples), checkFlat("server", serverSamples)); err != nil {
		return err
	}
	fmt.Fprintln(out, "both ends are flat")
	return nil
}
