package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/rsock-go/rnet/cmd/rnet/internal/gotool"
)

var goCommand = command{
	name: "go", summary: "build, install, run or test a Go program with rnet beneath package net",
	help: `Usage: rnet go build|install|run|test [the go tool's arguments]

Runs the go tool so that the program's net.Dial, net.Listen and their kin use
shared memory or RDMA wherever both ends can, and TCP elsewhere. It changes
neither the program's files nor the installed Go.

  rnet go install github.com/nats-io/nats-server/v2@latest
  rnet go test ./...

The program then reads the RNET_ variables. RNET_LOG=info says what each
connection gets, and RNET_TRANSPORTS=tcp switches rnet off.

With -tags nordma a static binary stays static, and has shared memory only.
Commands that build nothing, such as env and mod, go to the tool as they are.`,
	verbatim: runGo,
}

func runGo(args []string) error {
	if len(args) == 0 {
		return usagef("give a command of the go tool: build, install, run or test")
	}
	tool, err := gotool.Prepare(args, func(notice string) { fmt.Fprintln(os.Stderr, "rnet go:", notice) })
	if err != nil {
		return err
	}
	return become(tool)
}

func asksForHelp(args []string) bool {
	return len(args) == 1 && slices.Contains([]string{"-h", "-help", "--help"}, args[0])
}
