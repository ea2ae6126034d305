//go:build programs && linux

package unedited

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

type product struct {
	server, client string
	// start uses fixed ports, since the namespace is the test's own.
	start     func(*cluster)
	workloads []workload
}

type workload struct {
	// name is the client's word for it.
	name, description string
	// ops is enough to outweigh what a cluster says as it forms. It is 0 for brief
	// connections, which stay on TCP.
	ops int
}

var (
	nats = product{"nats-server", "natsclient", startNATS, []workload{
		{"request", "128 B request and reply, one at a time", 5000},
		{"publish", "16 KiB messages, 64 at a time", 4096},
		{"jetstream", "16 KiB messages stored on three replicas and read back", 2048},
	}}
	etcd = product{"etcd", "etcdclient", startEtcd, []workload{
		{"small", "256 B put and get, one at a time", 2000},
		{"large", "32 KiB put and get, 16 at a time", 1000},
	}}
	caddy = product{"caddy", "webclient", startCaddy, []workload{
		{"file", "1 MiB file, 8 at a time", 200},
		{"proxy-large", "1 MiB file through the proxy", 200},
		{"proxy-small", "4 KiB file through the proxy", 5000},
		{"connect", "4 KiB file, each on a new connection", 0},
	}}
)

func startNATS(c *cluster) {
	const routes = "nats://127.0.0.1:6221,nats://127.0.0.1:6222,nats://127.0.0.1:6223"
	for n := 1; n <= 3; n++ {
		c.serve(fmt.Sprintf("127.0.0.1:422%d", n), "nats-server", fmt.Sprintf(`--name n%[1]d --addr 127.0.0.1 --port 422%[1]d
			--jetstream --store_dir n%[1]d --cluster_name test --cluster nats://127.0.0.1:622%[1]d --routes %[2]s`, n, routes))
	}
}

// startEtcd leaves out fsync, or the disk would be all that is measured.
func startEtcd(c *cluster) {
	const members = "n1=http://127.0.0.1:2381,n2=http://127.0.0.1:2382,n3=http://127.0.0.1:2383"
	for n := 1; n <= 3; n++ {
		c.serve(fmt.Sprintf("127.0.0.1:237%d", n), "etcd", fmt.Sprintf(`--name n%[1]d --unsafe-no-fsync --log-level warn
			--listen-client-urls http://127.0.0.1:237%[1]d --advertise-client-urls http://127.0.0.1:237%[1]d
			--listen-peer-urls http://127.0.0.1:238%[1]d --initial-advertise-peer-urls http://127.0.0.1:238%[1]d
			--initial-cluster %[2]s`, n, members))
	}
}

// startCaddy runs a file server, and a reverse proxy to it in a second process.
func startCaddy(c *cluster) {
	const caddyfile = `{
	admin off
	auto_https off
	persist_config off
}

http://127.0.0.1:%d {
	bind 127.0.0.1
	%s
}
`
	c.write("small", testbed.Bytes(1, 4<<10))
	c.write("large", testbed.Bytes(2, 1<<20))
	for i, directive := range []string{"file_server", "reverse_proxy 127.0.0.1:8080"} {
		config, port := fmt.Sprint("Caddyfile", i), 8080+i
		c.write(config, fmt.Appendf(nil, caddyfile, port, directive))
		c.serve(fmt.Sprint("127.0.0.1:", port), "caddy", "run --adapter caddyfile --config "+config)
	}
}

func (p product) run(t *testing.T, b build) *cluster {
	c := newCluster(t, b)
	p.start(c)
	c.awaitListeners()
	return c
}

func TestNATS(t *testing.T)  { nats.test(t) }
func TestEtcd(t *testing.T)  { etcd.test(t) }
func TestCaddy(t *testing.T) { caddy.test(t) }

// mostOnTCP is the share of a payload that the kernel may carry.
const mostOnTCP = 0.2

// test runs the plain build too, which shows that the counter sees what TCP carries.
func (p product) test(t *testing.T) {
	if !isolated(t, p.server, p.client) {
		return
	}
	for _, b := range builds {
		t.Run(string(b), func(t *testing.T) {
			c := p.run(t, b)
			for _, w := range p.workloads {
				t.Run(w.name, func(t *testing.T) {
					const briefOps = 2000
					r := c.work(t, p.client, fmt.Sprint("-ops=", cmp.Or(w.ops, briefOps)), w.name)
					t.Logf("the kernel carried %d bytes, %.2f%% of the payload's %d", r.kernelBytes, 100*r.kernelShare(), r.Payload)
					if b == plain {
						assert.Greater(t, r.kernelShare(), 1.0)
					} else if w.ops > 0 {
						assert.Less(t, r.kernelShare(), mostOnTCP)
					}
				})
			}
		})
	}
}
