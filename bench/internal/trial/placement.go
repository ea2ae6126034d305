package trial

import (
	"encoding/json"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/rsock-go/rnet/bench/internal/confine"
	"github.com/rsock-go/rnet/bench/internal/work"
)

// limits are where a trial's two processes start.
type limits struct{ client, server confine.Limit }

// limitsFor needs a release, also when it fails.
func limitsFor(placement work.Placement) (l limits, err error) {
	switch placement {
	case work.OwnCores:
		var cores []int
		if cores, err = confine.Cores(2); err == nil {
			l.client.Cores, l.server.Cores = cores[:1], cores[1:]
		}
	case work.OneCore:
		l.client.Cores, err = confine.Cores(1)
		l.server = l.client
	case work.OwnQuotas:
		if l.client.Cgroup, err = confine.NewQuota(); err == nil {
			l.server.Cgroup, err = confine.NewQuota()
		}
	case work.Anywhere:
	}
	return l, err
}

func (l limits) release() (err error) {
	for _, dir := range []string{l.client.Cgroup, l.server.Cgroup} {
		if dir != "" {
			err = errors.Join(err, confine.RemoveQuota(dir))
		}
	}
	return err
}

// holdSignals keeps Ctrl-C, SIGTERM and a lost terminal from ending this process
// until resume is called. Cgroups would outlive it.
func holdSignals() (resume func()) {
	held := make(chan os.Signal, 1)
	for _, s := range []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGHUP} {
		if !signal.Ignored(s) { // as under nohup
			signal.Notify(held, s)
		}
	}
	return func() {
		if signal.Stop(held); len(held) > 0 {
			os.Exit(1)
		}
	}
}

// enterLimit restarts a child that was given a limit, within it.
func enterLimit() error {
	text := os.Getenv(limitVariable)
	if text == "" {
		return nil
	}
	var limit confine.Limit
	if err := errors.Join(json.Unmarshal([]byte(text), &limit), os.Unsetenv(limitVariable)); err != nil {
		return err
	}
	return limit.Restart()
}
