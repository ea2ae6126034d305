package contender

import (
	"context"
	"net"

	"github.com/rsock-go/rnet"
)

func rnetContenders() []Contender {
	on := func(name, network string, reach Reach, allowed ...rnet.Transport) Contender {
		dialer, config := &rnet.Dialer{Transports: allowed}, &rnet.ListenConfig{Transports: allowed}
		listen := func(network, address string) (net.Listener, error) {
			return config.Listen(context.Background(), network, address)
		}
		return Contender{
			Name: name, Reach: reach, Ability: FullConn, Negotiates: network == "tcp",
			Listen: listenOn(listen, network), Dial: dialOn(dialer.Dial, network),
		}
	}
	fallback := on("fallback", "tcp", AnyAddress)
	fallback.Listen = listenOn(net.Listen, "tcp")
	return []Contender{
		on("shm", "shm", SameHost),
		on("rdma", "rdma", RDMAAddress),
		on("auto", "tcp", AnyAddress),
		on("auto-rdma", "tcp", RDMAAddress, rnet.RDMA, rnet.TCP),
		fallback,
	}
}
