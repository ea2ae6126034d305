package transport

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/rsock"
)

const (
	envTransports  = "RNET_TRANSPORTS"
	envSHMUsers    = "RNET_SHM_USERS"
	envMemoryLimit = "RNET_MEMORY_LIMIT"
)

// envList returns the comma-separated items of a variable, or none if it is blank.
func envList(name string) []string {
	value := strings.TrimSpace(os.Getenv(name))
	if value == "" {
		return nil
	}
	items := strings.Split(value, ",")
	for i, item := range items {
		items[i] = strings.TrimSpace(item)
	}
	return items
}

func transportsFromEnv() ([]Kind, error) {
	var kinds []Kind
	for _, item := range envList(envTransports) {
		kind, ok := parseKind(item)
		if !ok {
			return nil, fmt.Errorf("%s: %q is not tcp, shm or rdma", envTransports, item)
		}
		kinds = append(kinds, kind)
	}
	return kinds, nil
}

func shmUsersFromEnv() ([]int, error) {
	var users []int
	for _, item := range envList(envSHMUsers) {
		uid, err := strconv.ParseUint(item, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("%s: %q is not a numeric user id", envSHMUsers, item)
		}
		users = append(users, int(uid))
	}
	return users, nil
}

// memoryLimitFromEnv reads a size as GOMEMLIMIT spells it. Unset is zero.
func memoryLimitFromEnv() (int64, error) {
	value := strings.TrimSpace(os.Getenv(envMemoryLimit))
	if value == "" {
		return 0, nil
	}
	digits := strings.TrimRight(value, "KMGTiB")
	shift, known := map[string]int{"": 0, "B": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40}[value[len(digits):]]
	size, err := strconv.ParseInt(digits, 10, 64)
	if !known || err != nil || size <= 0 || size > math.MaxInt64>>shift {
		return 0, fmt.Errorf("%s: %q is not a positive size such as 67108864 or 64MiB", envMemoryLimit, value)
	}
	return size << shift, nil
}

var processHost = sync.OnceValues(hostFromEnv)

// Default returns the process's host. It fails if the environment is malformed.
func Default() (*Host, error) { return processHost() }

func hostFromEnv() (*Host, error) {
	users, err := shmUsersFromEnv()
	if err != nil {
		return nil, err
	}
	limit, err := memoryLimitFromEnv()
	if err != nil {
		return nil, err
	}
	h := newHost(
		func() (ibv.Provider, error) { return shm.New(shm.Config{Users: users}) },
		func() (ibv.Provider, error) { return rdmacore.New() },
		rsock.StackConfig{},
	)
	h.stacks[RDMA].cfg.MemoryLimit = limit
	return h, nil
}
