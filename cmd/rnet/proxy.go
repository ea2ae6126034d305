package main

import (
	"context"
	"flag"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/proxy"
)

var proxyCommand = command{
	name: "proxy", summary: "carry other programs' TCP connections over rnet",
	help: `Usage: rnet proxy [flags] LISTEN_ADDRESS TARGET_ADDRESS

Forwards each connection to the target, with its half-closes and resets. A pair
of proxies takes a program in any language across the fabric:

  rnet proxy shm://127.0.0.1:7000 127.0.0.1:6379    # beside the server
  rnet proxy 127.0.0.1:6380 shm://127.0.0.1:7000    # beside the client

SIGTERM closes the listener and lets open connections finish. Ctrl-C or a second
SIGTERM resets them.`,
	define: func(flags *flag.FlagSet) action {
		opts := pathFlags(flags)
		transportsFlag(flags, opts)
		allowFlag(flags, opts)
		var p proxy.Proxy
		define(flags, &p.MaxConns, "max-conns", "4096", "reset new connections while this `number` are open", count(1, 1<<20))
		define(flags, &p.Drain, "drain", "30s", "after SIGTERM, give open connections this `duration`", duration(0))

		return func(inv *invocation, args []string) error {
			addrs, err := parseAddresses(args, 2, 2)
			if err != nil {
				return err
			}
			if addrs[0] == addrs[1] {
				return usagef("the proxy would forward to itself")
			}
			ln, err := opts.Listen(inv.stop, addrs[0])
			if err != nil {
				return inv.orInterrupted(err)
			}
			inv.announce(addrs[0].Network, ln)
			p.Log = inv.log
			p.Dial = func(ctx context.Context) (rnet.Conn, error) { return opts.Dial(ctx, addrs[1]) }
			return p.Serve(inv.stop, inv.abort, ln)
		}
	},
}
