package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"strings"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/proxy"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

var proxyCommand = command{
	name: "proxy", summary: "carry other programs' TCP connections over rnet",
	help: `Usage: rnet proxy [flags] LISTEN_ADDRESS TARGET_ADDRESS

Forwards each connection to the target, with its half-closes and resets. A pair
of proxies takes a program in any language across the fabric:

  rnet proxy shm://127.0.0.1:7000 127.0.0.1:6379    # beside the server
  rnet proxy 127.0.0.1:6380 shm://127.0.0.1:7000    # beside the client

With -metrics it serves Prometheus metrics at /metrics, and a status page at
/debug/rnet.

SIGTERM closes the listener and lets open connections finish. Those that outlast
-drain are reset, and the exit code is then 1. Ctrl-C or a second SIGTERM resets
them at once.`,
	define: func(flags *flag.FlagSet) action {
		opts := pathFlags(flags)
		transportsFlag(flags, opts)
		allowFlag(flags, opts)
		var p proxy.Proxy
		define(flags, &p.MaxConns, "max-conns", "4096", "reset new connections while this `number` are open", count(1, 1<<20))
		define(flags, &p.Drain, "drain", "30s", "after SIGTERM, give open connections this `duration`", duration(0))
		var metrics endpoint.Address
		define(flags, &metrics, "metrics", "", "serve metrics and the status page at this `address`: host:port, or a port of 127.0.0.1", parseHTTPAddress)

		return func(inv *invocation, args []string) error {
			addrs, err := parseAddresses(args, 2, 2)
			if err != nil {
				return err
			}
			if addrs[0] == addrs[1] {
				return usagef("the proxy would forward to itself")
			}
			p.Log = inv.log
			if metrics != (endpoint.Address{}) {
				// With package net, so that scrapes are not among the connections that they count.
				ln, err := new(net.ListenConfig).Listen(inv.stop, metrics.Network, metrics.HostPort)
				if err != nil {
					return inv.orInterrupted(fmt.Errorf("-metrics: %w", err))
				}
				defer p.ServeStatus(ln, opts.Admits)()
				site := "http://" + ln.Addr().String()
				inv.log.Info("serving", "metrics", site+proxy.MetricsPath, "page", site+proxy.PagePath)
			}
			ln, err := opts.Listen(inv.stop, addrs[0])
			if err != nil {
				return inv.orInterrupted(err)
			}
			inv.announce(addrs[0].Network, ln)
			p.Dial = func(ctx context.Context) (rnet.Conn, error) { return opts.Dial(ctx, addrs[1]) }
			return p.Serve(inv.stop, inv.abort, ln)
		}
	},
}

// parseHTTPAddress also takes a URL. A port alone is one of loopback, since the page names peers.
func parseHTTPAddress(s string) (endpoint.Address, error) {
	if s = settings.Trim(s); s != "" && strings.Trim(s, "0123456789") == "" {
		s = "127.0.0.1:" + s
	}
	if scheme, rest, isURL := strings.Cut(s, "://"); isURL && strings.EqualFold(scheme, "http") {
		s = strings.TrimSuffix(strings.TrimSuffix(rest, "/"), proxy.MetricsPath)
	} else if isURL && !strings.HasPrefix(strings.ToLower(scheme), "tcp") {
		return endpoint.Address{}, errors.New("metrics are served only as plain HTTP over kernel TCP")
	}
	return endpoint.Parse(s)
}
