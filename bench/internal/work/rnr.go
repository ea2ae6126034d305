package work

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const deviceClass = "/sys/class/infiniband"

// readRNR returns the host's receiver-not-ready counters by name, each summed
// over all ports. It is empty on a host whose drivers keep none.
func readRNR(root string) map[string]int64 {
	counters := map[string]int64{}
	paths, _ := filepath.Glob(filepath.Join(root, "*/ports/*/hw_counters/*"))
	for _, path := range paths {
		name := filepath.Base(path)
		// mlx5 counts a send that found no receive as out_of_buffer.
		if !strings.Contains(name, "rnr") && name != "out_of_buffer" {
			continue
		}
		text, _ := os.ReadFile(path)
		if n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
			counters[name] += n
		}
	}
	return counters
}

// rnr sums the receiver-not-ready counters of the hosts involved.
func (c *Client) rnr() (map[string]int64, error) {
	counters := readRNR(deviceClass)
	if !c.Remote {
		return counters, nil
	}
	answer, err := c.Peers[0].Ask(AskRNR)
	for name := range counters {
		counters[name] += answer.RNR[name]
	}
	return counters, err
}
