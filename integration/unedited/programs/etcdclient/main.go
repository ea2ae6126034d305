// Etcdclient works an etcd cluster. Each operation puts a value through one node and
// gets it through the next, so the leader's place favours no run.
package main

import (
	"context"
	"fmt"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/rsock-go/rnet/integration/unedited/programs/internal/load"
)

func main() {
	load.Main(map[string]load.Workload{"small": putAndGet(1, 256), "large": putAndGet(16, 32<<10)})
}

func connect(ctx context.Context, address string) (*etcd.Client, error) {
	node, err := etcd.New(etcd.Config{Endpoints: []string{address}, Logger: zap.NewNop()})
	if err != nil {
		return nil, err
	}
	return node, load.Await("a leader", func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := node.Put(ctx, "ready", "")
		return err
	})
}

func putAndGet(workers, size int) load.Workload {
	return func(ctx context.Context, addresses []string) (job load.Job, err error) {
		nodes := make([]*etcd.Client, len(addresses))
		for i, address := range addresses {
			if nodes[i], err = connect(ctx, address); err != nil {
				return job, err
			}
		}
		node := func(n uint64) *etcd.Client { return nodes[n%uint64(len(nodes))] }
		return load.Job{Workers: workers, Batch: 1, Size: 2 * uint64(size), Step: func(ctx context.Context, n uint64) error {
			key := fmt.Sprintf("%d/%d", size, n)
			if _, err := node(n).Put(ctx, key, string(load.Message(n, size))); err != nil {
				return err
			}
			got, err := node(n+1).Get(ctx, key)
			if err != nil {
				return err
			}
			if len(got.Kvs) != 1 {
				return fmt.Errorf("key %s has %d values", key, len(got.Kvs))
			}
			return load.Check(got.Kvs[0].Value, n, size)
		}}, nil
	}
}
