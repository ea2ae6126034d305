package main

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/child"
)

// serverVariable makes this program the server. It holds a network and an address.
const serverVariable = "RNET_SOAK_SERVER"

// The server sends its addresses, and then a sample for each message that it gets.
type serverProcess struct {
	*child.Process
	addresses addresses
}

func serveIfChild() {
	if network, address, ok := strings.Cut(os.Getenv(serverVariable), " "); ok {
		failServer(serve(network, address))
		os.Exit(0)
	}
}

func startServer(o options) (p serverProcess, err error) {
	cmd := child.Command(fmt.Sprintf("%s=%s %v", serverVariable, o.network, netip.AddrPortFrom(o.addr, 0)))
	if p.Process, err = child.Start(cmd); err != nil {
		return p, err
	}
	if p.addresses, err = await[addresses](p, "addresses"); err != nil {
		_ = p.Close()
	}
	return p, err
}

// await kills a server that does not answer in time.
func await[T addresses | sample](p serverProcess, what string) (answer T, err error) {
	defer time.AfterFunc(patience, p.Kill).Stop()
	if answer, err = child.Receive[T](p.Channel); err != nil {
		err = fmt.Errorf("waiting for the server's %s: %w", what, err)
	}
	return answer, err
}

func (p serverProcess) sample() (sample, error) {
	_ = child.Send(p.Channel, struct{}{}) // a server that is gone gives no answer
	return await[sample](p, "sample")
}

func (p serverProcess) stop() error {
	if err := p.Close(); err != nil {
		return fmt.Errorf("waiting for the server's exit: %w", err)
	}
	return nil
}
