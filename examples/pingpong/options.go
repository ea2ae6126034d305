package main

import (
	"flag"
	"fmt"
	"io"
	"math"
	"slices"
)

type options struct {
	// server is the host to dial, or empty in the server itself.
	server  string
	tcpPort int
	dialect dialect

	device                            string
	port, gidIndex, mtu, serviceLevel int

	size, qps, depth, iterations int
	events                       bool
}

func (o options) isClient() bool { return o.server != "" }

// parseOptions also writes its error, and the usage, to complaints.
func parseOptions(args []string, complaints io.Writer) (options, error) {
	var o options
	flags := flag.NewFlagSet("pingpong", flag.ContinueOnError)
	flags.SetOutput(complaints)
	flags.Usage = func() {
		fmt.Fprintln(complaints, "usage: pingpong [flags]       wait for a client\n       pingpong [flags] HOST  be the client of HOST")
		flags.PrintDefaults()
	}
	flags.IntVar(&o.tcpPort, "p", 18515, "TCP `port` for the exchange of addresses")
	flags.StringVar(&o.device, "d", "", "RDMA `device` (default: the first)")
	flags.IntVar(&o.port, "i", 1, "`port` of the device")
	flags.IntVar(&o.size, "s", 4096, "`bytes` in a message")
	flags.IntVar(&o.mtu, "m", 1024, "path MTU in `bytes`")
	flags.IntVar(&o.qps, "q", 16, "`number` of QPs")
	flags.IntVar(&o.depth, "r", 500, "`number` of receives, in the SRQ or shared out among the QPs")
	flags.IntVar(&o.iterations, "n", 1000, "`number` of round trips, over all QPs")
	flags.IntVar(&o.serviceLevel, "l", 0, "service `level`")
	flags.BoolVar(&o.events, "e", false, "sleep on completion events instead of polling")
	flags.IntVar(&o.gidIndex, "g", -1, "`index` of the local GID, or -1 to address by LID")
	flags.StringVar((*string)(&o.dialect), "x", "", "for a client with -q 1, the server's `kind`: rc or srq (default: rc if it answers within a second)")

	// Flags may follow the host too, as they may with getopt.
	var hosts []string
	err := flags.Parse(args)
	if err == nil && flags.NArg() > 0 {
		o.server, hosts = flags.Arg(0), []string{flags.Arg(0)}
		err = flags.Parse(flags.Args()[1:])
	}
	if err != nil {
		return o, err
	}
	err = o.check()
	if hosts = append(hosts, flags.Args()...); len(hosts) > 1 || slices.Contains(hosts, "") {
		err = fmt.Errorf("want one host or none, not %q", hosts)
	}
	if err != nil {
		fmt.Fprintln(complaints, err)
		flags.Usage()
	}
	return o, err
}

func (o options) check() error {
	for _, f := range []struct {
		name             string
		value, low, high int
	}{
		{"p", o.tcpPort, 1, math.MaxUint16},
		{"i", o.port, 1, math.MaxUint8},
		{"s", o.size, 1, 1<<30 - 1},
		{"q", o.qps, 1, tableSize},
		{"r", o.depth, 1, 1 << 24},
		{"n", o.iterations, 1, math.MaxInt32},
		{"l", o.serviceLevel, 0, 15},
		{"g", o.gidIndex, -1, math.MaxUint8},
	} {
		if f.value < f.low || f.value > f.high {
			return fmt.Errorf("-%s is %d, outside %d to %d", f.name, f.value, f.low, f.high)
		}
	}
	switch {
	case !slices.Contains([]int{256, 512, 1024, 2048, 4096}, o.mtu):
		return fmt.Errorf("-m is %d, not 256, 512, 1024, 2048 or 4096", o.mtu)
	case o.depth < o.qps:
		return fmt.Errorf("-r is %d, but each of the %d QPs needs a receive", o.depth, o.qps)
	case !slices.Contains([]dialect{detect, rc, srq}, o.dialect):
		return fmt.Errorf("-x is %q, not rc or srq", o.dialect)
	case o.dialect == rc && o.qps > 1:
		return fmt.Errorf("-x rc needs -q 1, not %d", o.qps)
	}
	return nil
}
