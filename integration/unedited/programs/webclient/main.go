// Webclient gets files from a file server, the first address, or through a reverse
// proxy, the second. It compares them with those in its own folder.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"

	"github.com/rsock-go/rnet/integration/unedited/programs/internal/load"
)

const (
	direct, proxied = 0, 1
	workers         = 8
)

func main() {
	keeping := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: workers}}
	closing := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	load.Main(map[string]load.Workload{
		"file":        download(keeping, direct, "large"),
		"proxy-large": download(keeping, proxied, "large"),
		"proxy-small": download(keeping, proxied, "small"),
		"connect":     download(closing, direct, "small"),
	})
}

func download(client *http.Client, server int, name string) load.Workload {
	return func(_ context.Context, addresses []string) (load.Job, error) {
		want, err := os.ReadFile(name)
		if err != nil {
			return load.Job{}, err
		}
		buffers := sync.Pool{New: func() any { return new(bytes.Buffer) }}
		return load.Job{Workers: workers, Batch: 1, Size: uint64(len(want)), Step: func(ctx context.Context, _ uint64) error {
			got := buffers.Get().(*bytes.Buffer)
			defer buffers.Put(got)
			got.Reset()
			if err := get(ctx, client, "http://"+addresses[server]+"/"+name, got); err != nil {
				return err
			}
			if !bytes.Equal(want, got.Bytes()) {
				return fmt.Errorf("got %d bytes that are not file %s", got.Len(), name)
			}
			return nil
		}}, nil
	}
}

func get(ctx context.Context, client *http.Client, url string, body io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	_, err = io.Copy(body, response.Body)
	return err
}
