package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"net"
	"os"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
)

var catCommand = command{
	name: "cat", summary: "join standard input and output to a connection",
	help: `Usage: rnet cat [flags] ADDRESS
       rnet cat -listen [flags] ADDRESS

Copies standard input to one connection, and the connection to standard output.
The end of the input half-closes the connection, and the peer's half-close closes
the output. It exits when both have ended. A failure or a signal resets the
connection, so the peer cannot take a part for the whole. With -listen, a peer
that resets before it has sent anything, as rnet doctor does, does not count.

  rnet cat -listen 127.0.0.1:7000 </dev/null >copy
  rnet cat 127.0.0.1:7000 <file`,
	define: func(flags *flag.FlagSet) action {
		opts := pathFlags(flags)
		transportsFlag(flags, opts)
		allowFlag(flags, opts)
		listen := flags.Bool("listen", false, "wait for one connection at ADDRESS")
		quit := flags.Bool("quit", false, "exit when the peer has finished, even if the input has not")

		return func(inv *invocation, args []string) error {
			addrs, err := parseAddresses(args, 1, 1)
			if err != nil {
				return err
			}
			if !*listen && opts.Allow != nil {
				return errAllowOnClient
			}
			if *listen {
				return inv.orInterrupted(listenAndCat(inv, *opts, addrs[0], *quit))
			}
			conn, err := opts.Dial(inv.stop, addrs[0])
			if err != nil {
				return inv.orInterrupted(err)
			}
			in := newInput(os.Stdin, func() {})
			in.commit()
			return inv.orInterrupted(cat(inv, conn, in, *quit))
		}
	},
}

var errProbe = errors.New("the peer reset the connection before it sent anything")

// listenAndCat listens until a connection has proved to be no probe.
func listenAndCat(inv *invocation, opts endpoint.Options, at endpoint.Address, quit bool) error {
	ln, err := opts.Listen(inv.stop, at)
	if err != nil {
		return err
	}
	defer ln.Close()
	defer context.AfterFunc(inv.stop, func() { _ = ln.Close() })()
	inv.announce(at.Network, ln)
	in := newInput(os.Stdin, func() { _ = ln.Close() })
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		if err := cat(inv, conn.(rnet.Conn), in, quit); !errors.Is(err, errProbe) {
			return err
		}
		inv.log.Info("still waiting", "peer", conn.RemoteAddr().String(), "because", errProbe.Error())
	}
}

// cat may return with a copy blocked on a standard file, which nothing can
// interrupt. The process ends next, unless the error is errProbe.
func cat(inv *invocation, conn rnet.Conn, in *input, quit bool) error {
	stream := endpoint.NewStream(conn)
	level := slog.LevelDebug
	if inv.json {
		level = slog.LevelInfo
	}
	log := inv.log.With("peer", conn.RemoteAddr().String(), "transport", rnet.TransportOf(conn).String())
	if why := rnet.FallbackReason(conn); why != nil {
		log = log.With("fallback", why.Error())
	}
	log.Log(inv.stop, level, "connected")

	sent, received := make(chan error, 1), make(chan error, 1)
	abandon := make(chan struct{})
	go func() {
		n, err := in.sendTo(stream, abandon)
		if err == nil {
			log.Log(inv.stop, level, "sent", "bytes", n)
			err = stream.CloseWrite()
		} else {
			log.Log(inv.stop, level, "sending failed", "bytes", n, "error", err.Error())
		}
		sent <- err
	}()
	go func() {
		var n int64
		err := endpoint.ReadEach(stream, make([]byte, chunkSize), func(got []byte) error {
			in.commit()
			n += int64(len(got))
			_, err := os.Stdout.Write(got)
			return err
		})
		if err == nil {
			in.commit()
			log.Log(inv.stop, level, "received", "bytes", n)
			err = os.Stdout.Close()
		}
		received <- err
	}()

	var sendErr error
	for received != nil || sent != nil && !quit {
		var err error
		select {
		case sendErr = <-sent:
			// A peer that stopped reading may have said why: that is still to be printed.
			if sent = nil; !errors.As(sendErr, new(*net.OpError)) {
				err = sendErr
			}
		case err = <-received:
			received = nil
		case <-inv.stop.Done():
			err = errInterrupted
		}
		if err == nil {
			continue
		}
		stream.Reset()
		if !endpoint.IsReset(err) || received != nil || in.committed.Load() {
			return err
		}
		if close(abandon); sent != nil {
			<-sent //nolint:errcheck // the reset is the cause
		}
		if in.committed.Load() { // by the sender's last chunk
			return err
		}
		return errProbe
	}
	if sendErr != nil && !quit {
		stream.Reset()
		return sendErr
	}
	finished := make(chan error, 1)
	go func() { finished <- stream.FinishBeforeExit() }()
	select {
	case err := <-finished:
		return err
	case <-inv.stop.Done():
		return errInterrupted
	}
}
